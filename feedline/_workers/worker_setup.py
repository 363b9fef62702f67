"""Sets a process up as a worker, and undoes what it should not have inherited."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
from contextlib import suppress
from typing import Any

# Workers run side by side, so each gets one thread. It also keeps OpenMP from waiting, after a
# fork, for threads that stayed behind in the parent.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "JAX_PLATFORMS": "cpu",  # JAX would claim most of a GPU's memory.
}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def thread_pools() -> Any:
    """The loaded BLAS and OpenMP libraries. Finding them is slow, so the result is cached."""
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    import warnings

    try:
        import threadpoolctl
    except ImportError:  # A checkout can be run without installing anything, as `make gpu` does.
        return None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About which libraries the user has mixed.
        return threadpoolctl.ThreadpoolController()


def cap_threads(pools: Any) -> None:
    os.environ.update(ENVIRONMENT)
    if pools is not None:
        pools.limit(limits=1)
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setNumThreads(0)


def keep_off_accelerators() -> None:
    if (paddle := sys.modules.get("paddle")) is not None and paddle.get_device() != "cpu":
        paddle.set_device("cpu")
    if (jax := sys.modules.get("jax")) is not None:
        jax.config.update("jax_platforms", "cpu")


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, only to fault it in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def drop_signal_handlers() -> None:
    """Remove inherited signal handlers, such as one that saves a checkpoint on SIGTERM."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def detach_stdin() -> None:
    if (null := os.open(os.devnull, os.O_RDONLY)) != 0:
        os.dup2(null, 0)
        os.close(null)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def reset_multiprocessing() -> None:
    """What `multiprocessing` does in its own children, for the queues and proxies of a dataset."""
    if (process := sys.modules.get("multiprocessing.process")) is not None:
        process._children.clear()
        process.current_process()._config.pop("daemon", None)  # A dataset may start processes.
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util._finalizer_registry.clear()
        util._run_after_forkers()


def finish_multiprocessing() -> None:
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        for process in sys.modules["multiprocessing"].active_children():
            if not process.daemon:  # It would be waited for.
                process.terminate()
        util._exit_function()


def kill_group_on_hangup(fd: int) -> None:
    """Have Linux kill our process group when this pipe's or socket's other end closes.

    The kernel does it alone, so it works even if this process is dead or stuck holding the GIL.
    """
    import fcntl

    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
