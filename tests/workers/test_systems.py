"""Loading on Pythons and kernels that lack something, and under tight limits."""

import ctypes
import errno
import os
import select
from types import SimpleNamespace

import numpy as np
import pytest

from feedline import DataLoader
from feedline._transport import arena, libc
from tests.support import Calls, Stream, lists, output_of, script, slot_bytes

PAIRS = [[0, 1], [2, 3]]


def libc_with(monkeypatch, *, without=(), **replaced):
    real = libc._libc()
    names = {"mmap", "mremap", "munmap", "madvise", "fallocate", "memfd_create", "syscall"}
    calls = {name: getattr(real, name) for name in names.difference(without) if hasattr(real, name)}
    monkeypatch.setattr(libc, "_libc", lambda: SimpleNamespace(**calls | replaced))
    monkeypatch.setattr(arena, "_why_no_memory_files", arena._why_no_memory_files.__wrapped__)


def transport_of(loader):
    with loader:
        assert lists(loader) == PAIRS
        return loader.report().to_dict()["transport"], " ".join(str(loader.report()).split())


@pytest.mark.linux
@pytest.mark.parametrize("missing", [(), ["memfd_create"]], ids=["conda", "old glibc too"])
def test_shared_memory_needs_no_memfd_create_in_python(monkeypatch, missing):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    libc_with(monkeypatch, without=missing)
    with DataLoader(range(4), 2, num_workers=1, worker_mode="process") as loader:
        assert lists(loader) == PAIRS
        assert slot_bytes() > 0
        assert loader.report().to_dict()["transport"] == "shared memory"
        assert "sockets" not in str(loader.report())


@pytest.mark.linux
def test_the_report_says_when_and_why_batches_travel_through_sockets(monkeypatch):
    def refuse(name, flags):
        ctypes.set_errno(errno.EPERM)
        return -1

    libc_with(monkeypatch, memfd_create=refuse)
    transport, text = transport_of(DataLoader(range(4), 2, num_workers=1, worker_mode="process"))
    assert transport == "sockets"
    assert "through sockets" in text
    assert "refuses the call memfd_create (Operation not permitted)" in text
    assert transport_of(DataLoader(range(4), 2, num_workers=0))[0] is None


@pytest.mark.linux
def test_memory_that_cannot_be_given_back_is_counted_and_used_again(monkeypatch):
    libc_with(monkeypatch, fallocate=lambda *_: -1)  # as under gVisor
    pool = arena.Arena()
    slot = pool.acquire()
    slot.capacity = 1 << 20
    pool.release(slot)
    pool.trim(keep=0)
    assert pool.nbytes == 1 << 20
    pool.close()

    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    rows, before = np.arange(1 << 21).reshape(1 << 10, -1), slot_bytes()
    with DataLoader(rows, 8, num_workers=1, worker_mode="process") as loader:
        for _ in range(8):  # Each epoch sends the dataset again.
            assert sum(int(batch.sum()) for batch in loader) == rows.sum()
        assert slot_bytes() - before < 4 * rows.nbytes


@pytest.fixture
def start_up(tmp_path, monkeypatch):
    """Has each fresh interpreter run some code before it does anything else."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(
            f"import os\nopen({str(tmp_path / 'starts')!r}, 'a').write('.')\n{code}"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
        return tmp_path / "starts"

    return install


def test_a_worker_that_dies_before_it_connects_is_an_error_at_once(start_up):
    starts = start_up("os._exit(3)")
    with pytest.raises(RuntimeError, match="Worker 0 exited with code 3 before it connected"):
        list(DataLoader(range(4), 2, num_workers=1, worker_mode="process"))
    assert starts.read_text() == "."


@pytest.mark.linux
def test_that_death_is_seen_even_if_the_workers_socket_stays_open(start_up):
    start_up("import time\nos._exit(3) if os.fork() else time.sleep(60)")
    with pytest.raises(RuntimeError, match="exited with code 3 before it connected"):
        list(DataLoader(range(4), 2, num_workers=1, worker_mode="process", timeout=30))


def test_large_messages_pass_both_ways_without_poll_as_on_windows(monkeypatch):
    monkeypatch.delattr(select, "poll", raising=False)
    monkeypatch.setattr(arena, "_why_no_memory_files", lambda: "a test has switched it off")
    monkeypatch.setenv("FEEDLINE_START_METHOD", "spawn")
    rows = np.arange(1 << 20).reshape(8, -1)  # Each row is more than a socket holds.
    with DataLoader(rows, 2, num_workers=2, worker_mode="process", timeout=60) as loader:
        assert np.array_equal(np.concatenate(list(loader)), rows)


def test_a_windows_venv_starts_its_interpreter_without_the_launcher(monkeypatch):
    from feedline._workers import spawned

    venv = SimpleNamespace(platform="win32", executable="venv.exe", _base_executable="base.exe")
    monkeypatch.setattr(spawned, "sys", venv)
    assert spawned._interpreter() == ("base.exe", {"__PYVENV_LAUNCHER__": "venv.exe"})


@pytest.mark.linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("where", ["Slow()", "convert()", "log()"])
def test_ending_a_busy_worker_prints_nothing(method, where, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    process = script(f"""
        import logging, os, pathlib, time
        import feedline
        from tests.support import Calls, eventually

        flag = pathlib.Path({str(tmp_path / "busy")!r})

        def wait():
            flag.touch()
            time.sleep(30)

        class Slow:
            __del__ = lambda self: wait()

        def convert():  # as compiled modules do when their import is interrupted
            try:
                wait()
            except KeyboardInterrupt:
                os.write(2, b"terminate called")
                os.abort()

        def log():
            try:
                wait()
            except BaseException:
                logging.exception("failed")
                raise

        with feedline.DataLoader(Calls(4, lambda _: {where}), 2, num_workers=1) as loader:
            batches = iter(loader)
            assert eventually(flag.exists)
        """)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0


def test_workers_leave_no_file_for_python_to_warn_about(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::ResourceWarning")
    process = script("""
        import os, feedline
        for os.environ["FEEDLINE_START_METHOD"] in ("fork", "spawn"):
            with feedline.DataLoader(range(4), 2, num_workers=1, worker_mode="process") as loader:
                print(len(list(loader)))
        """)
    assert process.communicate(timeout=60) == ("2\n2\n", "")


@pytest.mark.linux
@pytest.mark.parametrize(("method", "step"), [("fork", 1), ("spawn", 2)])
def test_any_shortage_of_descriptors_is_reported_as_that(method, step, monkeypatch):
    monkeypatch.setenv("FEEDLINE_START_METHOD", method)
    process = script(f"""
        import gc, os, resource, warnings
        import feedline

        def load():
            with feedline.DataLoader(range(4), 2, num_workers=2, worker_mode="process") as loader:
                assert [batch.tolist() for batch in loader] == {PAIRS}

        warnings.simplefilter("error", RuntimeWarning)
        load()
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for limit in range(3, 27, {step}):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                load()
                print("loaded")
            except OSError as error:
                assert "ulimit -n" in str(error)
                print("refused")
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
            gc.collect()
            assert len(os.listdir("/proc/self/fd")) == 4, limit
        """)
    out, err = process.communicate(timeout=120)
    assert err == ""
    assert set(out.split()) == {"refused", "loaded"}


def out_of_descriptors(index):
    if index == 1:
        raise OSError(errno.EMFILE, "Too many open files", "1.jpg")
    return index


class Resumable(Stream):
    def __iter__(self):
        return map(self.function, range(self.length))


@pytest.mark.parametrize("kind", [Calls, Resumable])
def test_a_sample_is_not_skipped_for_lack_of_descriptors(kind, workers):
    loader = DataLoader(kind(8, out_of_descriptors), 2, on_error="skip", **workers)
    with pytest.raises(OSError, match=r"Too many open files .*ulimit -n.*1\.jpg") as caught:
        list(loader)
    assert caught.value.errno == errno.EMFILE


@pytest.mark.linux
def test_workers_start_without_the_packages_that_only_installing_brings():
    out = output_of("""
        import sys
        sys.modules["threadpoolctl"] = sys.modules["tqdm"] = None
        import feedline
        print(len(list(feedline.DataLoader(range(4), 2, num_workers=1, worker_mode="process"))))
        """)
    assert out == "2\n"


def test_a_report_prints_whatever_bytes_a_files_name_has(caplog):
    caplog.set_level("ERROR", "feedline")  # pytest-xdist can't send a log that has such a name.

    def read(index):
        if index == 1:
            raise OSError("can't read caf\udce9.jpg")
        return index

    loader = DataLoader(Calls(8, read), 4, on_error="skip", num_workers=0)
    list(loader)
    assert rb"caf\udce9.jpg" in str(loader.report()).encode()
