"""`PackedDataset`. Only a plain loop uses its `__iter__`: a loader uses `_sources/packing`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from feedline._system.checks import flag, integer
from feedline.datasets._base import IterableDataset, is_stream
from feedline.datasets._blocks import rows_of
from feedline.datasets._mapped import MappedDataset
from feedline.datasets._packing.packer import Block, Packer, block_size
from feedline.datasets._packing.table_rows import TableRows
from feedline.datasets._packing.tokens import as_document, join
from feedline.datasets._traits import Builtin, Fingerprint, Traits, forwarded, traits
from feedline.datasets._wrappers import is_indexed

_LONGEST_ROW = 1 << 24
_LARGEST_TOKEN = (1 << 31) - 1


class PackedDataset(Builtin, IterableDataset[dict[str, Any]]):
    """Rows of `seq_len` tokens, made from tokenised documents of any length.

    Each row is a dict of three int64 arrays, in the form that the models of transformers take.
    `input_ids` holds the tokens. `position_ids` starts again at 0 for each document. `labels` is
    not shifted, and is -100 at each document's first token and on padding. No token is dropped or
    repeated, and the last row is padded.

    A loader's `shuffle` and `shard` apply to the documents. The number of rows isn't known in
    advance, so the dataset has no `len()`, and several ranks need `steps_per_epoch`.

    Args:
        documents: An indexed dataset, a table or a stream. Each sample is a list or an array of
            token ids, or a dict with `input_ids`. A dict may also have `labels` of the same length,
            with -100 wherever there should be no loss. Many documents are read before any is used,
            so a stream must yield a new object each time, and not refill an old one.
        seq_len: The number of tokens in a row, which is at most 2**24.
        split: If True, a document that doesn't fit continues in the next row. If False, it goes
            whole into the row that it fits best, and the gaps are padded. A document that is longer
            than a row is cut in either case.
        eos: A token to add at the end of each document, even of one that is empty or already ends
            with it.
        pad: The token to pad rows with.

    Examples:
        >>> rows = PackedDataset([[5, 6, 7], [8, 9]], 4, eos=1)
        >>> [row["input_ids"].tolist() for row in rows]
        [[5, 6, 7, 1], [8, 9, 1, 0]]
    """

    def __init__(
        self,
        documents: Any,
        seq_len: int,
        *,
        split: bool = True,
        eos: int | None = None,
        pad: int = 0,
    ) -> None:
        is_dataset = is_indexed(documents) or is_stream(documents)
        if isinstance(documents, (str, bytes, dict, type)) or not is_dataset:
            raise TypeError(
                "documents must be a dataset with __len__ and __getitem__, or with __iter__, got "
                f"{documents!r:.80}"
            )
        if traits(documents).kind == "packed":
            raise TypeError("documents has been packed already, so pass the unpacked documents")
        self.documents, self.split = documents, flag("split", split)
        self.seq_len = _within("seq_len", seq_len, 1, _LONGEST_ROW)
        self.eos = None if eos is None else _within("eos", eos, 0, _LARGEST_TOKEN)
        self.pad = _within("pad", pad, 0, _LARGEST_TOKEN)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rows of one pass over the documents, in order."""
        packer = self._packer()
        for documents in self._blocks():
            packer.add(Block(join(documents, self.eos)))
            yield from _ready_rows(packer)
        packer.finish()
        yield from _ready_rows(packer)

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            "A PackedDataset is read in order, not by index. Iterate it, or give it to one of "
            "feedline's loaders."
        )

    def _packer(self) -> Packer:
        return Packer(self.seq_len, self.split, self.pad)

    def _checked_documents(self, shuffle_buffer: int | None = None) -> MappedDataset:
        """A dataset of `Document`s. It is a stream if the user's is, and is indexed otherwise."""
        documents = MappedDataset(self.documents, as_document)
        if traits(documents).kind == "indexed":
            return documents
        return _mapped_in_batches(documents, shuffle_buffer)  # type: ignore[no-any-return]

    def _blocks(self) -> Iterator[list[Any]]:
        documents = self._checked_documents()
        known = traits(documents)
        if known.map_samples is not None:
            samples, read, size = iter(known.unmapped), known.map_samples, block_size(None)
        else:
            samples, size = iter(range(len(documents))), block_size(len(documents))
            read = known.read_many or (lambda indices: [documents[index] for index in indices])
        while block := list(itertools.islice(samples, size)):
            yield read(block)

    def _traits(self) -> Traits:
        known = forwarded([self.documents])

        def fingerprint() -> Fingerprint:
            own = {"seq_len": self.seq_len, "split": self.split, "eos": self.eos, "pad": self.pad}
            return {**known.fingerprint(), **own}

        return known._replace(
            kind="packed",
            fingerprint=fingerprint,
            # A tokenizer would hold up the loop, and in each rank start a thread for every core.
            inline_safe=known.inline_safe and not known.draws,
            views=False,
            mixtures=(),  # The workers tell them of each pass, which may span several epochs.
        )


def _mapped_in_batches(dataset: Any, shuffle_buffer: int | None) -> Any:
    """Rebuild a stream or a table so that reading a sample is separate from tokenising it.

    Then nothing is tokenised for another rank, or while a stream is replayed to resume.
    """
    if type(dataset) is MappedDataset:
        inner = _mapped_in_batches(dataset.dataset, shuffle_buffer)
        return MappedDataset(inner, dataset._map_many, batched=True)
    return TableRows(dataset, shuffle_buffer) if traits(dataset).kind == "table" else dataset


def _ready_rows(packer: Packer) -> Iterator[dict[str, Any]]:
    while packer.rows:
        yield from rows_of(packer.take(1)[0])


def _within(name: str, value: Any, least: int, most: int) -> int:
    if (number := integer(name, value, least)) > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number
