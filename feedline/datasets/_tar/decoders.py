"""From a member's bytes to its value."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._batches.tensors import is_numeric
from feedline._system.checks import require
from feedline.datasets._tar.fields import Kind, extension_of
from feedline.images._pillow import decode_rgb, open_image

Decoder = Callable[[bytes], Any]


def _pil(data: bytes) -> Any:
    return decode_rgb(io.BytesIO(data), "data")


def _rgb(data: bytes) -> Any:
    return np.array(_pil(data))


def _pixels(data: bytes) -> Any:
    return np.array(open_image(io.BytesIO(data)))


def _npy(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _npz(data: bytes) -> Any:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _int(data: bytes) -> int:
    return int(data if data.isdigit() else _text(data))


def _typed(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))


_NAMED: dict[str, Decoder] = {
    "rgb": _rgb,
    "pil": _pil,
    "pixels": _pixels,
    "npy": _npy,
    "npz": _npz,
    "json": json.loads,
    "text": _text,
    "int": _int,
    "bytes": bytes,
}
_EXTENSIONS = {
    "rgb": "avif bmp gif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp",
    "npy": "npy",
    "npz": "npz",
    "json": "json jsn",
    "text": "txt text transcript",
    "int": "cls cls2 index inx id",
}
_DEFAULTS = {ext: _NAMED[name] for name, exts in _EXTENSIONS.items() for ext in exts.split()}


class Decoding:
    """The user's `decode` and `dtypes`, checked."""

    def __init__(self, decode: Any, dtypes: Any, fields: Sequence[str] | None) -> None:
        if not isinstance(decode, bool | Mapping):
            raise TypeError(f"decode must be True, False or a dict of decoders, not {decode!r}")
        self.enabled = decode is not False
        given = decode if isinstance(decode, Mapping) else {}
        self._own = {
            extension: _decoder(name, how)
            for name, how in given.items()
            for extension in _extensions("decode", name, fields)
        }
        if isinstance(dtypes, list | tuple) and fields and len(dtypes) == len(fields):
            dtypes = {
                f: dtype for f, dtype in zip(fields, dtypes, strict=True) if dtype is not None
            }
        if not isinstance(dtypes, Mapping | None):
            raise TypeError(f"dtypes must be a dict, or a list as long as fields, not {dtypes!r}")
        self._dtypes = {
            extension: _dtype(name, dtype)
            for name, dtype in (dtypes or {}).items()
            for extension in _extensions("dtypes", name, fields)
        }

    def users_functions(self) -> list[Decoder]:
        return [decoder for decoder in self._own.values() if decoder not in _NAMED.values()]

    def dtype(self, kind: Kind) -> np.dtype[Any] | None:
        return next((self._dtypes[name] for name in _names(kind) if name in self._dtypes), None)

    def decoder(self, kind: Kind) -> Decoder | None:
        """None leaves the member as a view."""
        if (dtype := self.dtype(kind)) is not None:
            return functools.partial(_typed, dtype)
        if not self.enabled:
            return None
        names = _names(kind)
        own = next((self._own[name] for name in names if name in self._own), None)
        decoder = _DEFAULTS.get(names[-1], bytes) if own is None else own
        if decoder in (_rgb, _pil, _pixels):
            require("PIL", "images")
        return decoder

    def absent(self, kind: Kind) -> Any:
        """What stands for a missing member."""
        decoder = self.decoder(kind)
        if decoder is None:
            return memoryview(b"")
        return decoder(b"") if decoder is bytes or self.dtype(kind) is not None else None

    def check_dtypes_apply(self, kinds: Sequence[Kind]) -> None:
        if unused := self._dtypes.keys() - {name for kind in kinds for name in _names(kind)}:
            fields = sorted({kind.field for kind in kinds})
            raise ValueError(f"dtypes names {sorted(unused)}, but the fields are {fields!r:.300}")


def _names(kind: Kind) -> tuple[str, ...]:
    """Most specific first: `seg.png` is tried before `png`."""
    return kind.extension, kind.field.lower(), kind.extension.rpartition(".")[2]


def _extensions(argument: str, name: Any, fields: Sequence[str] | None) -> list[str]:
    """Alternatives go by the first one's name if they are a field, and otherwise by their own."""
    if not isinstance(name, str):
        raise TypeError(f"the keys of {argument} must be extensions, not {name!r}")
    extensions = list(map(extension_of, name.split(";")))
    return extensions[:1] if extensions[0] in map(str.lower, fields or ()) else extensions


def _decoder(name: str, how: Any) -> Decoder:
    decoder: Decoder | None = _NAMED.get(how) if isinstance(how, str) else how
    if not callable(decoder):
        raise ValueError(f"decode[{name!r}] must be a function or one of {list(_NAMED)}: {how!r}")
    return decoder


def _dtype(name: str, given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if not is_numeric(dtype):
        raise TypeError(f"dtypes[{name!r}] must be a NumPy type of number, not {given!r}")
    return dtype
