"""Packed datasets. Workers tokenise blocks of documents, and the loader cuts them into rows."""

from typing import Any

from feedline._sources.base import Source, SourceOptions
from feedline._sources.packing.indexed import IndexedPackedSource
from feedline._sources.packing.streams import StreamPackedSource
from feedline.datasets._traits import traits


def packed_source(dataset: Any, options: SourceOptions) -> Source:
    """The source for a `PackedDataset`, or for a `MappedDataset` of one."""
    known = traits(dataset)
    packed = dataset if known.map_samples is None else known.unmapped
    is_stream = traits(packed.documents).kind == "stream"
    source = StreamPackedSource if is_stream else IndexedPackedSource
    return source(packed, options, known.map_samples)
