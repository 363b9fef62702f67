"""Checks documents, and joins them into one array of tokens."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._batches.collate import Allocate

# It has a column for each token, which holds its id, its position in its document and its label.
Tokens = NDArray[np.int32]
IDS, POSITIONS, LABELS = range(3)

NO_TOKENS: Tokens = np.empty((3, 0), np.int32)
IGNORED = -100  # the label that torch's cross entropy leaves out

_ONE_DOCUMENT = (
    "Each sample has to be one document, so call a tokenizer without return_tensors, and give a "
    'table in a MixedDataset batch_format="row".'
)


class Document(NamedTuple):
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]


def as_document(sample: Any) -> Document:
    """Raise an error that says what is wrong with a sample that isn't a tokenised document."""
    if not isinstance(sample, Mapping):
        ids = _integers("A document", sample)
        return Document(ids, ids)
    if "input_ids" not in sample:
        raise ValueError(
            f"A document has no input_ids, only {list(sample)!r:.80}. Tokenise the documents with "
            "MappedDataset before packing them."
        )
    ids = labels = _integers("A document's input_ids", sample["input_ids"])
    if sample.get("labels") is not None:
        labels = _integers("A document's labels", sample["labels"])
    if len(labels) != len(ids):
        raise ValueError(f"A document has {len(ids)} input_ids but {len(labels)} labels")
    if (mask := sample.get("attention_mask")) is not None and 0 in mask:
        raise ValueError("A document's attention_mask shows padding. Tokenise without padding.")
    return Document(ids, labels)


def join(documents: Sequence[Document], eos: int | None, allocate: Allocate = np.empty) -> Tokens:
    """Lay the documents end to end, each followed by `eos` if there is one."""
    ending = np.array([] if eos is None else [eos], np.int32)
    lengths = [len(document.ids) + len(ending) for document in documents]
    tokens = allocate((3, sum(lengths)), NO_TOKENS.dtype)
    np.concatenate([part for each in documents for part in (each.ids, ending)], out=tokens[IDS])
    labels = [part for each in documents for part in (each.labels, ending)]
    np.concatenate(labels, out=tokens[LABELS])
    starts = np.cumsum(lengths) - lengths
    tokens[POSITIONS] = np.arange(tokens.shape[1]) - np.repeat(starts, lengths)
    return tokens


def padding(length: int, pad: int) -> Tokens:
    """Padding counts as a document of its own, so that it has no effect on the others."""
    tokens = np.empty((3, length), np.int32)
    tokens[IDS], tokens[POSITIONS], tokens[LABELS] = pad, np.arange(length), IGNORED
    return tokens


def as_rows(parts: Sequence[Tokens], seq_len: int) -> dict[str, NDArray[np.int64]]:
    """Cut tokens into the rows of a batch."""
    ids, positions, labels = (
        np.concatenate([part[field] for part in parts], dtype=np.int64).reshape(-1, seq_len)
        for field in (IDS, POSITIONS, LABELS)
    )
    # A document that runs on from the row before starts again at position 0.
    np.minimum(positions, np.arange(seq_len), out=positions)
    labels[positions == 0] = IGNORED
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def _integers(name: str, value: Any) -> NDArray[np.int32]:
    if isinstance(value, (str, bytes)):
        raise TypeError(f"{name} is text. Tokenise it with MappedDataset before packing it.")
    if type(value) is list:  # For a tokenizer's lists, this takes a third of NumPy's time.
        with suppress(struct.error, TypeError):
            return np.frombuffer(struct.pack(f"{len(value)}i", *value), np.int32)
    wanted = f"{name} must be a list or a one-dimensional array of integers"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{wanted}, not {value!r:.80}. {_ONE_DOCUMENT}") from None
    if array.ndim > 1:
        raise TypeError(f"{wanted}, not one of shape {array.shape}. {_ONE_DOCUMENT}")
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        found = f"{array.dtype} values" if array.ndim else f"{value!r:.80}"
        raise TypeError(f"{wanted}, not {found}")
    narrow = array.astype(np.int32)
    if not np.can_cast(array.dtype, np.int32) and (lost := array[narrow != array]).size:
        raise ValueError(f"{name} holds {lost[0]}, which doesn't fit in a 32-bit integer")
    return narrow
