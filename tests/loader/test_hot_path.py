"""The path of a batch through the trainer's process stays short enough to read."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest

import feedline
from tests.support import Calls

PACKAGE = str(Path(feedline.__file__).parent)


def calls_in_next(batches):
    """The file of each of our functions that one `next()` calls."""
    files = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.append(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        next(batches)
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.linux
def test_a_steady_next_makes_at_most_60_calls_in_14_files():
    # Batches this large travel in shared memory, and one to a task.
    dataset = Calls(10_000, lambda index: (np.zeros(1 << 18, np.float32), index))
    with feedline.DataLoader(dataset, 8, True, num_workers=2, worker_mode="process") as loader:
        batches, steps = iter(loader), []
        for _ in range(60):
            time.sleep(0.02)  # The training step, during which the workers catch up.
            steps.append(calls_in_next(batches))
    # Every so often the tuner reviews its settings as well, and more often on a slow machine.
    usual = sorted(steps[20:], key=len)[10]
    assert len(usual) <= 60
    assert len(set(usual)) <= 14
