"""Small datasets and checks that many tests share. Fresh interpreters import it, so it is light."""

import dataclasses
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil

import feedline
from bench import loopback

ROOT = Path(__file__).parent.parent


class Calls:
    """`length` samples, each of which is `function(index)`."""

    def __init__(self, length, function=int, thread_safe=False):
        self.length, self.function, self.thread_safe = length, function, thread_safe

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Stream:
    """`function(i)` for i up to `length`, divided over the lanes."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __iter__(self):
        info = feedline.get_worker_info()
        for index in range(info.id, self.length, info.num_workers):
            yield self.function(index)


class StatefulStream(Stream):
    next = None

    def __iter__(self):
        info = feedline.get_worker_info()
        start, self.next = info.id if self.next is None else self.next, None
        for index in range(start, self.length, info.num_workers):
            self.reached = index + info.num_workers
            yield self.function(index)

    def state_dict(self):
        return {"next": self.reached}

    def load_state_dict(self, state):
        self.next = state["next"]


def augmented(index):
    return index, np.random.rand(3).astype("float32"), random.random(), feedline.rng().random()


def frozen(batch):
    """A value that is equal for batches of the same structure, types and bytes."""
    if isinstance(batch, np.ndarray):
        return batch.dtype.str, batch.shape, batch.tobytes()
    if isinstance(batch, dict):
        return type(batch), [(key, frozen(value)) for key, value in batch.items()]
    if isinstance(batch, (tuple, list)):
        return type(batch), [frozen(value) for value in batch]
    if dataclasses.is_dataclass(batch):
        return type(batch), frozen(vars(batch))
    return batch


def epochs(dataset, *args, count=2, **options):
    with feedline.DataLoader(dataset, *args, **{"seed": 7, **options}) as loader:
        return [[frozen(batch) for batch in loader] for _ in range(count)]


def lists(loader):
    return [batch.tolist() for batch in loader]


def first_time(flag):
    """True for just one caller, in whichever process."""
    try:
        os.close(os.open(flag, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def slot_bytes():
    """The memory behind this process's open slot files."""
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        if entry.exists() and os.readlink(entry).startswith("/memfd:feedline "):
            total += entry.stat().st_blocks * 512
    return total


def script(source, *prefix, **popen):
    """Start a program in a new interpreter."""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes, **popen)


def output_of(source, *prefix):
    process = script(source, *prefix)
    try:
        out, err = process.communicate(timeout=170)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def on_loopback(*command, timeout=170, **options):
    """What the command prints, in a network namespace that has only loopback."""
    done = loopback.run(*command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-6000:]
    return done.stdout


def run_cases(path, *arguments, **options):
    """Run a file of tests that pytest doesn't collect by itself, with only loopback."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=8"]
    print(on_loopback(*pytest, *arguments, path, timeout=580, **options))
