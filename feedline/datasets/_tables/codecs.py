"""Arrays and images that are stored as bytes, in the forms that Petastorm writes."""

from __future__ import annotations

import functools
import importlib.util
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline._batches.collate import Allocate
from feedline._system.checks import choice, require
from feedline._system.errors import located
from feedline.datasets._tables import schemas
from feedline.datasets._tables.nesting import Array, Rule

_LARGEST_ARRAY = 4 << 30


class Codec(NamedTuple):
    decode: Callable[[bytes], Any]
    # What a schema declares, so that a batch of nothing but nulls is like any other.
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    def value(self, data: Any, name: str) -> Any:
        try:
            if isinstance(data, dict):
                data = _embedded_bytes(data)
            return None if data is None else self.decode(data)
        except Exception as error:
            raise located(error, f"while decoding column {name!r}") from None

    def column(self, array: Any, name: str, rule: Rule, allocate: Allocate) -> dict[str, Any]:
        values = [self.value(data, name) for data in array.to_pylist()]
        values = [value if value is None else np.asarray(value) for value in values]
        entries = {name: self._stacked(values, name, rule, allocate)}
        if rule.lists == "pad":
            lengths = [len(value) if np.ndim(value) else 0 for value in values]
            entries[f"{name}_lengths"] = np.array(lengths, np.int64)
        if rule.mask:
            entries[f"{name}_mask"] = np.array([value is not None for value in values], bool)
        return entries

    def _stacked(self, values: list[Any], name: str, rule: Rule, allocate: Allocate) -> Any:
        present = [value for value in values if value is not None]
        dtypes, shapes = {value.dtype for value in present}, {value.shape for value in present}
        if not present and self.dtype is not None and self.shape is not None:
            dtypes, shapes = {np.dtype(self.dtype)}, {tuple(size or 0 for size in self.shape)}
        if not dtypes and values and rule.lists != "ragged":
            rule.allow_nulls(name)  # Other batches may well come as arrays.
        if not dtypes or any(dtype.kind in "SUO" for dtype in dtypes):
            return values
        if len(dtypes) > 1:
            raise ValueError(f"Column {name!r} has arrays of {' and '.join(map(str, dtypes))}")
        (dtype,), pad = dtypes, rule.lists == "pad"
        if len(shapes) > 1 and (rule.lists == "dense" or (pad and len({*map(len, shapes)}) > 1)):
            raise ValueError(f"Column {name!r} can't be dense: it has shapes {sorted(shapes)[:4]}")
        if rule.lists == "ragged" or (len(shapes) > 1 and not pad):
            null = np.empty(0, dtype) if rule.replaces_nulls else None
            return [null if value is None else value for value in values]
        if len(present) < len(values):
            rule.allow_nulls(name)
        out = allocate((len(values), *map(max, zip(*shapes, strict=True))), dtype)
        if len(shapes) > 1:
            out[...] = rule.padding(dtype, name)
        for row, value in enumerate(values):
            if value is None:
                out[row] = rule.stand_in(dtype, name)
            else:
                corner: Any = (row, *map(slice, value.shape))
                out[corner] = value
        return out


def _embedded_bytes(file: dict[str, Any]) -> Any:
    """Hugging Face stores a file as its bytes and its path, either of which may be null."""
    if file["bytes"] is None and file["path"] is not None:
        raise ValueError(
            f"The row holds only the path {file['path']!r}, and not the file's bytes. Leave out "
            "the codec, and open the file in a transform"
        )
    return file["bytes"]


def ndarray(data: bytes) -> Array:
    array: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array


def compressed_ndarray(data: bytes) -> Array:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if len(members := archive.infolist()) != 1:
            raise ValueError(f"expected one array, found {archive.namelist()[:8]}")
        if members[0].file_size > _LARGEST_ARRAY:
            raise ValueError(f"the array would take {members[0].file_size:,} bytes, over 4 GiB")
        return ndarray(archive.read(members[0]))


def image(data: bytes, upright: bool = False) -> Array:
    """Grey, RGB or RGBA, at the depth that it was saved with. `upright` obeys the EXIF tag."""
    pillow = require("PIL.Image", "images")
    open_it = functools.partial(pillow.open, formats=_image_formats())
    picture = open_it(io.BytesIO(data))
    is_png = picture.format == "PNG"

    def turned(picture: Any) -> Any:
        # Pillow turns a TIFF upright as it loads it, and version 10.0 leaves the tag there.
        if upright and picture.format != "TIFF":
            require("PIL.ImageOps", "images").exif_transpose(picture, in_place=True)
        return picture

    if is_png and picture.tile[0][3] in ("RGB;16B", "RGBA;16B"):
        # Pillow keeps only each sample's high byte. Told the opposite byte order, it gives the low.
        again = open_it(io.BytesIO(data))
        again.tile = [(*tile[:3], f"{picture.mode};16L") for tile in again.tile]
        return np.asarray(np.asarray(turned(picture), np.uint16) << 8 | np.asarray(turned(again)))
    picture = turned(picture)
    if picture.mode == "1":
        picture = picture.convert("L")
    elif picture.mode in ("P", "CMYK", "YCbCr"):
        picture = picture.convert("RGBA" if "transparency" in picture.info else "RGB")
    sixteen_bits = is_png and picture.mode.startswith("I")
    return np.array(picture, np.uint16 if sixteen_bits else None)


@functools.cache
def _image_formats() -> list[str]:
    """Some others, such as EPS, are programs. Pillow reads AVIF from version 11.2."""
    formats = ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000"]
    return [*formats, "AVIF"] if importlib.util.find_spec("PIL.AvifImagePlugin") else formats


DECODERS = {"ndarray": ndarray, "compressed_ndarray": compressed_ndarray, "image": image}


def chosen_codecs(schema: Any, stored: Mapping[str, Codec], given: Any) -> dict[str, Codec]:
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"codecs must be a dict from column names to decoders, got {given!r:.80}")
    schemas.require_columns("codecs", given or (), schema)
    codecs = {name: stored[name] for name in schema.names if name in stored}
    for name, codec in (given or {}).items():
        codecs.pop(name, None)
        if codec is None:
            continue
        kind = schema.field(name).type
        if not (_is_binary(kind) or _is_hugging_face_file(kind)):
            raise TypeError(
                f"codecs decode bytes, or a struct of bytes and path, but column {name!r} is {kind}"
            )
        named = None if callable(codec) else choice(f"codecs[{name!r}]", codec, DECODERS)
        if named == "image" and _is_hugging_face_file(kind):  # as its own library decodes them
            codecs[name] = Codec(functools.partial(image, upright=True))
        else:
            codecs[name] = Codec(DECODERS[named] if named else codec)
    return codecs


def _is_binary(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def _is_hugging_face_file(kind: Any) -> bool:
    if not pa.types.is_struct(kind) or sorted(f.name for f in kind) != ["bytes", "path"]:
        return False
    return _is_binary(kind.field("bytes").type)
