"""Finds where a file's tokens lie, and their type, from its header or from Megatron's index."""

from __future__ import annotations

import io
import math
import struct
import zlib
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from feedline.datasets._storage import File

_START = 4096  # bytes, which hold any header and some tokens

_LLM_C_HEADER = 1024
_LLM_C = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # the version and type for each magic number

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents plus one
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}

# Any bytes are valid tokens, so only its name can show that a bare file holds something else.
_NOT_TOKENS = (
    *(".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar"),
    *(".npz", ".pt", ".pth", ".pkl", ".safetensors", ".parquet", ".arrow", ".h5", ".model"),
    *(".txt", ".csv", ".json", ".jsonl", ".yaml", ".log", ".py", ".md", ".index", ".metadata"),
)
_GIT_LFS_POINTER = b"version https://git-lfs"


class Layout(NamedTuple):
    offset: int  # of the first token, in bytes
    tokens: int
    dtype: np.dtype[Any]
    checksum: int = 0  # of the file's start


def layout_of(file: File, dtype: np.dtype[Any] | None) -> Layout:
    """`dtype` is the user's argument. A bare file needs it, and any other must agree with it."""
    if file.name.lower().endswith(_NOT_TOKENS):
        raise ValueError(
            f"{file.name} is not a token file, going by its name. TokenDataset reads uncompressed "
            ".bin and .npy files."
        )
    start = file.read(0, min(_START, file.size))
    if start.startswith(_GIT_LFS_POINTER):
        raise ValueError(f"{file.name} is a Git LFS pointer. Fetch its tokens with `git lfs pull`.")
    if start.startswith(npy.MAGIC_PREFIX):
        layout, source = _npy(start, file.name), "its header"
    elif int.from_bytes(start[:4], "little") in _LLM_C:
        layout, source = _llm_c(start, file.name), "its header"
    elif index := _megatron_index(file):
        layout, source = _megatron(index), index.name
    else:
        layout, source = _bare(file, dtype), "dtype="

    if layout.dtype.kind not in "iu":
        raise ValueError(f"{file.name} holds {layout.dtype} by {source}, but tokens are integers")
    if dtype is not None and dtype.name != layout.dtype.name:
        raise ValueError(
            f"dtype is {dtype.name}, but {file.name} holds {layout.dtype.name} by {source}. Only "
            "bare files need dtype=."
        )
    if file.size != (size := layout.offset + layout.tokens * layout.dtype.itemsize):
        raise ValueError(
            f"{file.name} is {'truncated' if file.size < size else 'too long'}: it has "
            f"{file.size:,} bytes, but by {source} its {layout.tokens:,} tokens end at {size:,}"
        )
    return layout._replace(checksum=zlib.crc32(start))


def _bare(file: File, dtype: np.dtype[Any] | None) -> Layout:
    if dtype is None:
        raise ValueError(
            f"{file.name} has no header, and no Megatron .idx file was found beside it, so give "
            "the type of its tokens with dtype=. nanoGPT writes uint16."
        )
    if file.size % dtype.itemsize:
        raise ValueError(
            f"{file.name} is truncated, or dtype is wrong: its {file.size:,} bytes are not a whole "
            f"number of {dtype.name}"
        )
    return Layout(0, file.size // dtype.itemsize, dtype)


def _npy(start: bytes, name: str) -> Layout:
    header: Any = io.BytesIO(start)
    try:
        is_first_version = npy.read_magic(header) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(header)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{name} has a truncated or damaged .npy header: {error}") from None
    if by_columns and math.prod(shape) != max(shape, default=1):
        raise ValueError(
            f"{name} is stored in Fortran order, so the tokens of a row are not together. Save "
            "np.ascontiguousarray(tokens) instead."
        )
    return Layout(header.tell(), math.prod(shape), dtype)


def _llm_c(start: bytes, name: str) -> Layout:
    if len(start) < _LLM_C_HEADER:
        raise ValueError(f"{name} is truncated: it ends inside its llm.c header")
    magic, version, tokens = struct.unpack_from("<III", start)
    known_version, dtype = _LLM_C[magic]
    if version != known_version:
        raise ValueError(
            f"{name} is an llm.c shard of version {version}, and only version {known_version} of "
            "its kind can be read"
        )
    return Layout(_LLM_C_HEADER, tokens, np.dtype(dtype))


def _megatron_index(file: File) -> File | None:
    index = file.with_suffix(".idx")
    if index is None:
        return None
    magic = index.read(0, min(len(_MEGATRON_MAGIC), index.size))
    return index if _MEGATRON_MAGIC.startswith(magic) else None  # It may be truncated.


def _megatron(index: File) -> Layout:
    """Reads only the header and the last sequence's entries, as the index may have gigabytes."""
    lengths_at = _MEGATRON_HEADER.size
    if index.size < lengths_at:
        raise ValueError(f"{index.name} is truncated: it ends inside its header")
    _, version, code, sequences, documents = _MEGATRON_HEADER.unpack(index.read(0, lengths_at))
    if version != 1 or code not in _MEGATRON_TYPES:
        raise ValueError(
            f"{index.name} is a Megatron index of an unknown kind: version {version}, type {code}"
        )
    offsets_at, documents_at = lengths_at + 4 * sequences, lengths_at + 12 * sequences
    if index.size < (size := documents_at + 8 * documents):
        raise ValueError(f"{index.name} is truncated: it has {index.size:,} of its {size:,} bytes")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    if not sequences:
        return Layout(0, 0, dtype)
    last_length = int.from_bytes(index.read(offsets_at - 4, 4), "little")
    last_offset = int.from_bytes(index.read(documents_at - 8, 8), "little")
    return Layout(0, last_offset // dtype.itemsize + last_length, dtype)
