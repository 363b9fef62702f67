"""Warnings about shards that can be read, but may not give the samples that the user expects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from feedline.datasets._tar.headers import Member, shown
from feedline.datasets._tar.index import Visible, first_repeat


class ShardWarnings:
    """Collects the problems of each shard, on any thread, and gives one warning of each kind."""

    def __init__(self, has_key_function: bool) -> None:
        self._has_key_function = has_key_function
        self._repeats: dict[str, Member] = {}
        self._hidden: dict[str, tuple[int, bytes]] = {}  # how many members, and the first
        self._hidden_roots: dict[str, bytes] = {}

    def note(self, shard: str, found: Visible) -> None:
        if repeat := first_repeat(found.samples):
            self._repeats[shard] = repeat
        if found.hidden:
            self._hidden[shard] = found.hidden, found.first_hidden
        if found.hidden_root and len(found.samples.counts):
            self._hidden_roots[shard] = found.hidden_root

    def messages(self) -> Iterator[str]:
        if self._repeats:
            shard, member = min(self._repeats.items())
            if self._has_key_function:
                remedy = "Have key= return a different pair (key, extension) for each member."
            else:
                remedy = "If it was meant to replace the first, unpack and pack the shard again."
            yield (
                f"The name {shown(member.name)} comes more than once in {shard} (again at offset "
                f"{member.offset}), and each repeat starts another sample.{_others(self._repeats)} "
                + remedy
            )
        if self._hidden:
            shard, (_, name) = min(self._hidden.items())
            yield (
                f"Members in hidden folders are not samples, so {shown(name)} of {shard} is left "
                f"out ({sum(count for count, _ in self._hidden.values()):,} in all). Earlier "
                "versions of feedline read them, so their checkpoints don't fit this dataset."
            )
        if roots := self._hidden_roots:
            # The longest is named, so that `.cache/.thumbnails` shows among shards from `.cache`.
            shard = min(roots, key=lambda shard: (-len(roots[shard]), shard))
            yield (
                f"All of {shard} lies under a hidden folder, {shown(roots[shard])}. That folder is "
                f"taken for the root of its data, so its samples are read.{_others(roots)} If they "
                "are not data, leave the shard out of paths."
            )


def _others(shards: Mapping[str, object]) -> str:
    return f" That happens in {len(shards):,} shards." if len(shards) > 1 else ""
