"""How many bad samples `on_error="skip"` allows."""

from __future__ import annotations

import logging
from typing import Any

from feedline._report import Recorder

MOST_SKIPPED = 0.25
_FAIR_SAMPLE = 1000  # Bad files come in runs, so fewer than this say little about the rest.

_log = logging.getLogger("feedline")


class SkipBudget:
    """Counts the samples that one epoch has skipped, and raises when there are too many."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.loaded = self._skipped = 0
        self._latest = ""

    def add(self, skipped: list[tuple[int, Any, str]]) -> None:
        for _, index, error in skipped:
            self._recorder.skipped(index, error)
            self._latest = f"sample {index!r}: {error}"
            self._skipped += 1
            if self._skipped == 1:
                _log.warning(
                    "Skipping %s. Further skipped samples are listed in loader.report().",
                    self._latest,
                )
        self._check(max(_FAIR_SAMPLE, self.loaded + self._skipped))

    def finish(self) -> None:
        self._check(self.loaded + self._skipped)

    def _check(self, tried: int) -> None:
        # A few are always allowed: what is left of a resumed epoch may be just those.
        if self._skipped > max(10 * bool(self.loaded), MOST_SKIPPED * tried):
            raise RuntimeError(
                f"Gave up after skipping {self._skipped} of {self.loaded + self._skipped} samples, "
                f"more than {MOST_SKIPPED:.0%}. The latest was {self._latest}"
            )
