"""What happens when another library drops a private name that feedline uses."""

import subprocess
import sys

import pytest

from feedline._random.context import WorkerInfo
from feedline._system import libraries
from feedline._system.libraries import paddle, torch
from feedline._workers.identity import FrameworkIdentity


def test_no_framework_is_imported_unasked():
    script = """
import sys
from feedline._system.libraries import jax, numpy, paddle, torch
torch.keep_torch_out_of_dev_shm()
assert torch.worker_info() is paddle.worker_info() is paddle.cuda_runtime() is None
assert jax.rank_and_world() is jax.coordinator() is None and not jax.is_running()
assert not {"torch", "paddle", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("module", ["sys", "a_module_that_has_moved"])
def test_a_missing_name_says_which_version_to_install(module):
    with pytest.raises(RuntimeError, match=rf"needs {module}\._gone, .* install library 1\.0"):
        libraries.private(module, "_gone", "library 1.0")


@pytest.mark.parametrize(("library", "name"), [(torch, "torch.utils.data"), (paddle, "paddle.io")])
def test_a_worker_is_shown_or_else_it_is_an_error(monkeypatch, library, name):
    get_worker_info = pytest.importorskip(name).get_worker_info
    with FrameworkIdentity(WorkerInfo(1, 2, 3, None)):
        assert (get_worker_info().id, get_worker_info().num_workers) == (1, 2)
    assert get_worker_info() is None
    monkeypatch.delattr(sys.modules[library._WORKER], "_worker_info")
    with pytest.raises(RuntimeError, match=library.CHECKED):
        library.swap_worker_info(None)


def test_jax_is_asked_in_public_if_its_internals_have_moved():
    script = """
import sys, types
from feedline._system.libraries import jax
sys.modules["jax"] = types.SimpleNamespace(process_index=lambda: 1, process_count=lambda: 4)
assert jax.is_running() and jax.rank_and_world() == (1, 4) and jax.coordinator() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
