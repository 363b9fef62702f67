"""The garbage collector, or another thread, may close a file just as the workers are forked."""

import contextlib

import pytest

from feedline._workers import worker_setup
from feedline.torch import DataLoader
from tests.support import lists


@pytest.mark.linux
def test_a_file_that_is_closed_as_workers_start_does_no_harm(monkeypatch):
    with contextlib.ExitStack() as files:
        for _ in range(8):
            files.enter_context(open(__file__, "rb"))
        # The loader has noted the open files by then, and goes on to reuse their descriptors.
        monkeypatch.setattr(worker_setup, "flush_output", files.close)
        assert lists(DataLoader(range(4), 2, num_workers=1)) == [[0, 1], [2, 3]]
