"""Token files as a dataset of equally long windows."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline._random.permutation import Indices
from feedline._system.checks import flag, integer
from feedline.datasets._gather import Columns, Gather, in_range, position
from feedline.datasets._storage import File, Paths, find
from feedline.datasets._tokens.formats import Layout, layout_of
from feedline.datasets._tokens.reader import WindowReader
from feedline.datasets._traits import PLAIN, Builtin, Traits

SUFFIXES = (".bin", ".npy")
_THREADS = 64  # that wait for a store's replies

Sample = dict[str, NDArray[np.int64]]


class TokenDataset(Builtin):
    """Windows of `seq_len` tokens, from files that hold token ids.

    It reads nanoGPT's files, llm.c's shards, Megatron's .bin files with their .idx, and .npy files.
    The files are laid end to end and cut into consecutive windows, wherever the documents end. Only
    the tokens after the last whole window are left out. A sample is a dict whose `input_ids` is an
    int64 array.

    The constructor reads only the headers. It raises a ValueError if `dtype` contradicts a file, or
    if a file's size is not what its header or index says.

    Args:
        paths: A file, folder, glob, brace range or URL, or a list of those. In a folder, all the
            .bin and .npy files are read, including any that are meant for validation.
        seq_len: The number of tokens in a window.
        dtype: The type of the stored tokens, such as "uint16". It is needed only for files that
            have neither a header nor an index, such as nanoGPT's.
        shift: If True, a sample also has `labels`, which holds the token that follows each of
            `input_ids`. Leave this off for a model that shifts its labels itself, as the models of
            transformers do.

    Examples:
        >>> sample = TokenDataset("train.bin", 4, dtype="uint16", shift=True)[1]
        >>> sample["input_ids"].tolist(), sample["labels"].tolist()
        ([4, 5, 6, 7], [5, 6, 7, 8])
    """

    def __init__(
        self, paths: Paths, seq_len: int, *, dtype: DTypeLike | None = None, shift: bool = False
    ) -> None:
        self._seq_len, self._shift = integer("seq_len", seq_len, 1), flag("shift", shift)
        self._keys = ("input_ids", "labels") if self._shift else ("input_ids",)
        stored = _integer_type(dtype)
        self._files = _without_indexes(find(paths, SUFFIXES))
        layouts = _layouts(self._files, stored)
        self._reader = WindowReader(self._files, layouts, self._seq_len + self._shift)
        self._length = (self._reader.tokens - self._shift) // self._seq_len
        if self._length < 1:
            others = " and the other files" * (len(self._files) > 1)
            raise ValueError(
                f"There are only {self._reader.tokens:,} tokens in {self._files[0].name}{others}, "
                f"and one window of seq_len={seq_len} needs {self._seq_len + self._shift:,}"
            )
        contents = [(layout.tokens, layout.dtype.str, layout.checksum) for layout in layouts]
        self._checksum = zlib.crc32(json.dumps(contents).encode())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Sample:
        return self._read(np.array([position(index, self._length)], np.int64))[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Sample]:
        if type(self).__getitem__ is not TokenDataset.__getitem__:  # A subclass overrides it.
            return [self[index] for index in indices]
        return self._read(in_range(indices, self._length))

    def __repr__(self) -> str:
        windows = f"{len(self)} windows of {self._seq_len} tokens"
        return f"<TokenDataset of {windows} in {len(self._files)} files>"

    def _read(self, indices: Indices) -> list[Sample]:
        columns = [np.empty((len(indices), self._seq_len), np.int64) for _ in self._keys]
        self._fill(indices, columns)
        return [dict(zip(self._keys, row, strict=True)) for row in zip(*columns, strict=True)]

    def _fill(self, indices: Indices, columns: Columns) -> None:
        windows = self._reader.read(indices * self._seq_len)
        for shift, column in enumerate(columns):
            column[...] = windows[:, shift : shift + self._seq_len]

    def _fill_for_gather(self, indices: Indices, columns: Columns) -> None:
        try:
            self._fill(indices, columns)
        except OSError as error:  # The loader then reads the samples again, and reports the error.
            raise IndexError(str(error)) from error

    def _traits(self) -> Traits:
        fields = (((self._seq_len,), np.dtype(np.int64)),) * len(self._keys)
        gather = Gather(self._length, self._keys, fields, self._fill_for_gather)
        fingerprint = {"tokens": f"crc32 {self._checksum:08x}", "seq_len": self._seq_len}
        return PLAIN._replace(gather=lambda: gather, fingerprint=fingerprint.copy)


def _integer_type(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    problem = f'dtype must be an integer type of NumPy, such as "uint16", got {dtype!r}'
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise TypeError(problem) from None
    if found.kind not in "iu":
        raise ValueError(problem)
    return found


def _without_indexes(files: list[File]) -> list[File]:
    """A glob may match Megatron's .idx files too. They are found again through their .bin."""
    token_files = [file for file in files if not file.name.lower().endswith(".idx")]
    stems = {os.path.splitext(file.name)[0] for file in token_files}
    for file in files:
        if os.path.splitext(file.name)[0] not in stems:
            raise ValueError(f"{file.name} is an index. Name the .bin file that goes with it.")
    return token_files


def _layouts(files: list[File], dtype: np.dtype[Any] | None) -> list[Layout]:
    if not any(file.remote for file in files):
        return [layout_of(file, dtype) for file in files]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(partial(layout_of, dtype=dtype), files))
