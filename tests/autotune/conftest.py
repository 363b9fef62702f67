from contextlib import ExitStack

import pytest

from bench.simulator import Machine


@pytest.fixture(autouse=True)
def _close_machines(monkeypatch):
    """Each simulated rank has a thread, which must not outlive its test."""
    make = Machine.__init__

    def make_and_close_later(machine, *args, **kwargs):
        make(machine, *args, **kwargs)
        machines.enter_context(machine)

    monkeypatch.setattr(Machine, "__init__", make_and_close_later)
    with ExitStack() as machines:
        yield
