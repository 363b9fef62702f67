"""Where a rank has got to in a packed dataset."""

from __future__ import annotations

from typing import Any, NamedTuple

VERSION = 1


class Cursor(NamedTuple):
    rank: int
    world: int
    place: Any  # the documents that are still to come, as plain values that depend on their kind
    epoch: int = 0
    step: int = 0  # batches delivered in this epoch
    last_lap: int | None = None  # Without `steps_per_epoch`, the epoch ends with this lap.
    skip: int = 0  # rows after `place` that have to be made and dropped
    # The rows since the very start, from which any rank can work out its own place. It is None
    # once the job has changed in a way that makes this impossible.
    rows: int | None = 0

    def skipping(self, rows: int) -> Cursor:
        total = None if self.rows is None else self.rows + rows
        return self._replace(skip=self.skip + rows, rows=total)

    def save(self) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict()}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Cursor:
        if saved["version"] > VERSION:
            raise ValueError(
                f"The checkpoint's position in a PackedDataset has version {saved['version']}, and "
                f"this feedline reads up to version {VERSION}. Upgrade feedline."
            )
        return cls(*(saved[name] for name in cls._fields))
