"""Picks the members that the user asked for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline._random.permutation import Indices
from feedline.datasets._tar.headers import shown
from feedline.datasets._tar.index import ShardIndex, first_repeat

ABSENT = 0  # the offset of a missing member. A header lies there, so no real member has it.


class Kind(NamedTuple):
    field: str  # its name in a sample
    extension: str  # in lower case


def extension_of(name: str) -> str:
    return name.strip().removeprefix(".").lower()


def parse_fields(fields: Any) -> dict[str, list[str]] | None:
    """Each field's name, and its extensions in order of preference."""
    if fields is None:
        return None
    given = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    if not all(isinstance(field, str) for field in given):
        raise TypeError(f"fields must be extensions, such as ['jpg;png', 'cls'], not {fields!r}")
    if isinstance(fields, set | frozenset):
        given.sort()
    parsed: dict[str, list[str]] = {}
    for field in given:
        name = field.partition(";")[0].strip().removeprefix(".")
        extensions = [extension_of(choice) for choice in field.split(";")]
        if not all(extensions) or name in parsed:
            raise ValueError(f"fields has an empty or repeated name in {field!r}")
        if name != "__key__":  # always there
            parsed[name] = extensions
    if not parsed:
        raise ValueError("fields names no member; pass None for all of them")
    return parsed


def select(
    index: ShardIndex, fields: dict[str, list[str]] | None, missing: str, shard: str
) -> tuple[ShardIndex, list[Kind]]:
    """Return an index of just these fields, and the list that its `kinds` now point into."""
    present = [extension.lower() for extension in index.extensions]
    if fields is None:
        return index, [Kind(extension, extension) for extension in present]

    sample_of = np.repeat(np.arange(len(index.counts)), index.counts)
    members = np.full((len(index.counts), len(fields)), -1)
    codes = np.zeros_like(members)
    kinds: list[Kind] = []
    for column, (name, extensions) in enumerate(fields.items()):
        for extension in reversed(extensions):  # so that the preferred one is written last
            spellings = [kind for kind, found in enumerate(present) if found == extension]
            matches = np.flatnonzero(np.isin(index.kinds, spellings))
            members[sample_of[matches], column] = matches
            codes[sample_of[matches], column] = len(kinds)
            kinds.append(Kind(name, extension))
        codes[members[:, column] < 0, column] = len(kinds) - 1

    whole = (members >= 0).all(axis=1)
    if missing == "error" and not whole.all():
        sample = int(whole.argmin())
        wanted = ";".join(list(fields.values())[members[sample].argmin()])
        own = np.flatnonzero(sample_of == sample)
        remedy = "Pass missing='skip' or missing='empty' to allow that."
        if repeat := first_repeat(index):
            remedy = (
                f"{shown(repeat.name)} comes twice, which starts another sample. If the second "
                "was meant to replace the first, unpack and pack the shard again: missing='skip' "
                "would keep the old value. Otherwise, pass missing='skip' or missing='empty'."
            )
        elif any("." in present[kind] for kind in index.kinds[own]):
            remedy += " If the names have dots before their extensions, pass key= instead."
        raise ValueError(
            f"sample {shown(index.key(sample))} of {shard} (at offset {index.offsets[own[0]]}) has "
            f"no {wanted!r}, only {[present[kind] for kind in index.kinds[own]]!r:.200}. {remedy}"
        )
    kept = whole if missing == "skip" else np.ones_like(whole)
    chosen: Indices = members[kept].ravel()
    picked = index._replace(
        keys=np.frombuffer(index.keys, np.uint8)[np.repeat(kept, index.key_sizes)].tobytes(),
        key_sizes=index.key_sizes[kept],
        counts=np.full(int(kept.sum()), len(fields)),
        kinds=codes[kept].ravel(),
        offsets=np.where(chosen < 0, ABSENT, index.offsets[chosen]),
        sizes=np.where(chosen < 0, 0, index.sizes[chosen]),
    )
    return picked, kinds
