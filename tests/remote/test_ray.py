"""What needs no cluster, and the run of `cases.py` on one."""

import copy
import pickle
import socket
import sys

import numpy as np
import pytest

import feedline
from bench import loopback, ray_cluster
from feedline._transport.regions import aligned_bytes
from feedline._transport.writers import BufferWriter
from feedline.remote import RayExecutor
from feedline.remote._objects import batches_in
from tests.support import frozen, output_of, run_cases


@pytest.mark.timeout(600)
def test_on_a_real_cluster():
    run_cases("tests/remote/cases.py")


@pytest.mark.parametrize("start", [ray_cluster.local_cluster, ray_cluster.extra_node])
def test_the_helpers_refuse_to_start_ray_beside_another_interface(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # So that a broken guard can't start it either.
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    for name, value in loopback.SETTINGS.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="Refusing to start"), start():
        pass


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"address": "auto"}, ValueError, "host:port"),
        ({"address": "head:99999"}, ValueError, "host:port"),
        ({"num_cpus": -1}, ValueError, "num_cpus"),
        ({"num_cpus": "2"}, TypeError, "num_cpus"),
        ({"resources": ["disk"]}, TypeError, "resources"),
        ({"resources": {"disk": float("nan")}}, ValueError, r"resources\['disk'\]"),
        ({"runtime_env": "pip"}, TypeError, "runtime_env"),
        ({"start_timeout": 0}, ValueError, "start_timeout"),
    ],
)
def test_a_bad_setting_is_named(options, error, message):
    with pytest.raises(error, match=message):
        RayExecutor(**options)


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"max_workers": 0}, {"worker_mode": "thread"}]
)
def test_options_that_leave_an_executor_nothing_to_do_are_refused(options):
    with pytest.raises(ValueError, match=f"executor .* used with {next(iter(options))}"):
        feedline.DataLoader(range(4), executor=RayExecutor(), **options)


def test_another_kind_of_executor_is_refused():
    with pytest.raises(TypeError, match=r"executor must be a feedline\.remote\.RayExecutor"):
        feedline.DataLoader(range(4), executor="ray")


def test_an_executor_can_be_copied_and_pickled():
    executor = RayExecutor(num_cpus=0.5, resources={"disk": 1})
    assert vars(pickle.loads(pickle.dumps(copy.deepcopy(executor)))) == vars(executor)


def test_a_missing_ray_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[ray\]"):
        RayExecutor()


def test_importing_the_package_leaves_ray_alone():
    assert output_of("import sys, feedline.remote; print('ray' in sys.modules)") == "False\n"


@pytest.mark.parametrize("seed", range(20))
def test_arrays_survive_the_buffer_growing_under_them(seed):
    rng, writer = np.random.default_rng(seed), BufferWriter()
    for _ in range(3):
        expected, packed = [], []
        for _ in range(rng.integers(1, 5)):
            values = [rng.random(int(10 ** rng.uniform(0, 5)) - 1) for _ in range(3)]
            arrays = [writer.allocate(value.shape, value.dtype) for value in values[:2]]
            for array, value in zip(arrays, values, strict=False):
                array[...] = value
            packed.append(writer.pack([*arrays, values[2]]))
            expected.append(frozen(values))
        contents = writer.take()
        stored = aligned_bytes(len(contents))
        stored[:], stored.flags.writeable = contents, False
        encoded = batches_in(stored, lanes=0)
        batches = [encoded.open(one) for one in packed]
        assert list(map(frozen, batches)) == expected
        assert all(array.flags.writeable for batch in batches for array in batch)
