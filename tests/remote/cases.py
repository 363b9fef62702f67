"""Checks on one real cluster, which `test_ray.py` runs where there is only loopback.

By hand: python -m bench.loopback -m pytest tests/remote/cases.py
"""

import ctypes
import dataclasses
import gc
import itertools
import os
import signal
import socket
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

import feedline
from bench import loopback
from bench.ray_cluster import extra_node, local_cluster
from feedline.remote import RayExecutor
from tests.support import (
    Calls,
    StatefulStream,
    augmented,
    epochs,
    eventually,
    first_time,
    frozen,
    lists,
    output_of,
)

loopback.require()

CPUS = 4


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # A dead node is noticed in seconds rather than a minute.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    with local_cluster(num_cpus=CPUS, object_store_memory=200 << 20, _system_config=quick) as ours:
        yield ours


@pytest.fixture(autouse=True)
def _everything_is_given_back(cluster):
    yield
    gc.collect()
    assert eventually(lambda: ray.available_resources().get("CPU") == CPUS)


def remote(dataset, *args, **options):
    options = {"seed": 7, "num_workers": 1, "executor": RayExecutor(), **options}
    return feedline.DataLoader(dataset, *args, **options)


def check_same_as_inline(dataset, *args, workers=2, **options):
    """Two epochs, and a checkpoint in each direction."""
    inline = feedline.DataLoader(dataset, *args, seed=7, num_workers=0, **options)
    expected = epochs(dataset, *args, num_workers=0, **options)
    with remote(dataset, *args, num_workers=workers, **options) as loader:
        assert list(map(frozen, loader)) == expected[0]
        inline.set_epoch(1)
        ours, theirs = iter(loader), iter(inline)
        for _ in range(3):
            next(theirs)
        assert [frozen(next(ours)) for _ in range(3)] == expected[1][:3]
        assert loader.state_dict() == inline.state_dict()
        assert list(map(frozen, ours)) == expected[1][3:]
        loader.load_state_dict(inline.state_dict())
        assert list(map(frozen, loader)) == expected[1][3:]
        return loader.report()


def resident_path(array):
    """The file behind the array's memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= array.ctypes.data < stop:
            return line
    raise AssertionError("not mapped")


def test_a_map_style_dataset_gives_the_same_batches_checkpoints_and_report():
    report = check_same_as_inline(Calls(203, augmented), 8, shuffle=True)
    assert (report.num_workers, report.to_dict()["worker_mode"]) == (2, "remote")
    assert "remote" in str(report)


def test_a_stream_gives_the_same_batches_and_checkpoints():
    check_same_as_inline(StatefulStream(101, augmented), 4, lanes=3)


def test_parquet_gives_the_same_batches_and_checkpoints(tmp_path):
    table = pa.table({"x": np.arange(5000), "name": [f"row {i}" for i in range(5000)]})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=400)
    dataset = feedline.datasets.ParquetDataset(tmp_path / "rows.parquet")
    check_same_as_inline(dataset, 64, shuffle=True, shuffle_buffer=1000)


def test_local_classes_and_errors_come_home_as_themselves():
    @dataclasses.dataclass
    class Pair:
        values: np.ndarray
        text: str

    class Unreadable(Exception):
        pass

    def sample(index):
        if index == 5:
            error = Unreadable("torn")
            error.lock = threading.Lock()
            raise error
        return index

    with remote(Calls(8, sample), 2, collate_fn=lambda s: Pair(np.array(s), "é")) as loader:
        batches = iter(loader)
        assert [type(next(batches)) for _ in range(2)] == [Pair, Pair]
        with pytest.raises(Unreadable, match=r"torn \(while loading sample 5\)") as caught:
            next(batches)
        assert "in sample" in str(caught.value.__cause__)
        assert next(batches).values.tolist() == [6, 7]


def test_a_dataset_that_cannot_be_sent_is_named():
    dataset = Calls(4)
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"Cannot send dataset\.lock"):
        list(remote(dataset, num_workers="auto"))


def test_a_dataset_that_cannot_be_rebuilt_says_why():
    class Homesick(Calls):
        def __setstate__(self, state):
            raise FileNotFoundError("/data/here")

    with pytest.raises(TypeError, match="could not rebuild the dataset: FileNotFoundError"):
        list(remote(Homesick(4)))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_dataset_is_sent_once_per_worker_and_work_ahead_is_bounded(persistent, tmp_path):
    class Logged:
        def __init__(self):
            self.offset, self.scratch = 0, np.zeros(100_000)

        def __setstate__(self, state):
            vars(self).update(state)
            with open(tmp_path / "arrivals", "a") as log:
                log.write(".")

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.scratch[index] = 1
            (tmp_path / f"sample {index}").touch()
            return index + self.offset

    dataset = Logged()
    with remote(dataset, prefetch_factor=3, persistent_workers=persistent) as loader:
        batches = iter(loader)
        next(batches)
        assert eventually((tmp_path / "sample 2").exists)
        time.sleep(0.3)
        assert len(list(tmp_path.glob("sample *"))) <= 4
        assert len(list(batches)) == 39
        dataset.offset = 100
        assert lists(loader)[0] == [0 if persistent else 100]
    assert (tmp_path / "arrivals").read_text() == ("." if persistent else "..")


def test_batches_lie_in_the_store_and_can_be_written_to_and_kept():
    dataset = Calls(150, lambda i: np.full(500_000, i, "float32"))  # more than the store holds
    with remote(dataset) as loader:
        kept = []
        for batch in loader:
            batch += 1
            kept.append(batch)
    assert "plasma" in resident_path(kept[0])
    assert "plasma" not in resident_path(kept[-1])
    for _ in range(30):
        ray.put(np.full(10 << 20, 255, "uint8"))
    assert [(batch.min(), batch.max()) for batch in kept] == [(i + 1, i + 1) for i in range(150)]


def test_a_large_dataset_is_shared_and_closing_gives_everything_back():
    def in_store():
        reply = get_memory_info_reply(state)
        return reply.store_stats.object_store_bytes_used

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    rows = np.ones((80, 1 << 20), "uint8")
    dataset = Calls(80, lambda i: (rows[i], rows.flags.writeable, os.getpid()))
    loader = remote(dataset, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    # Numbers and not arrays, since a batch that is kept rightly stays in the store.
    writable, pid = (field.item() for field in next(batches)[1:])
    assert not writable
    assert in_store() >= rows.nbytes
    loader.close()
    assert eventually(lambda: in_store() == 0)
    assert eventually(lambda: not psutil.pid_exists(pid))
    assert eventually(lambda: not list(Path(tempfile.gettempdir()).glob("feedline-*")))
    assert ray.get(ray.put("still running")) == "still running"


def test_persistent_workers_go_on_after_a_break():
    dataset = Calls(24, lambda i: time.sleep(0.01) or augmented(i))
    expected = epochs(dataset, 2, shuffle=True, num_workers=0, count=4)[3]
    with remote(dataset, 2, shuffle=True, persistent_workers=True, prefetch_factor=6) as loader:
        for _ in range(3):
            next(iter(loader))
        assert list(map(frozen, loader)) == expected


@pytest.mark.parametrize("kind", [Calls, StatefulStream])
def test_a_worker_killed_in_mid_epoch_changes_no_byte(kind, tmp_path):
    def sample(index):
        if index == 37 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return augmented(index)

    options = {"lanes": 2} if kind is StatefulStream else {"shuffle": True}
    expected = epochs(kind(80, augmented), 4, num_workers=0, count=1, **options)
    with pytest.warns(RuntimeWarning, match="while loading sample .*, and was replaced"):
        got = epochs(kind(80, sample), 4, num_workers=2, executor=RayExecutor(), count=1, **options)
    assert got == expected


def test_a_sample_that_always_crashes_is_named_and_skipped():
    dataset = Calls(12, lambda i: ctypes.string_at(0) if i == 6 else i)
    with (
        remote(dataset, 4, on_error="skip") as loader,
        pytest.warns(RuntimeWarning, match="crashed or was killed while loading sample 6"),
    ):
        assert lists(loader) == [[0, 1, 2, 3], [4, 5, 7], [8, 9, 10, 11]]


def test_a_timeout_names_the_sample_and_the_line_even_if_it_holds_the_gil():
    def stuck_in_c(index):
        return ctypes.PyDLL(None).pause() + ctypes.PyDLL(None).pause() if index == 5 else index

    with remote(Calls(8, stuck_in_c), 2, timeout=60) as loader:
        batches = iter(loader)
        next(batches)
        vars(loader._feedline_engine.options)["timeout"] = 2  # Starting may take longer than that.
        with pytest.raises(TimeoutError, match=r"(?s)is loading sample 5.*in stuck_in_c"):
            list(batches)
    assert eventually(lambda: not list(Path(tempfile.gettempdir()).glob("feedline-*")))


def test_a_lost_node_is_replaced_by_another_and_its_batches_redone():
    def sample(index):
        return np.random.rand(20_000)

    expected = epochs(Calls(60, sample), 2, num_workers=0, count=1)[0]
    executor = RayExecutor(num_cpus=0, resources={"far": 1})
    far = {"num_cpus": 0, "resources": {"far": 2}}
    with ExitStack() as stack:
        with extra_node(**far):
            loader = stack.enter_context(remote(Calls(60, sample), 2, executor=executor))
            batches = iter(loader)
            got = [frozen(next(batches)) for _ in range(5)]
        with extra_node(**far), pytest.warns(RuntimeWarning, match="lost with its node"):
            got += map(frozen, batches)
    assert got == expected


def test_a_cluster_with_no_room_says_what_is_missing():
    executor = RayExecutor(num_cpus=CPUS + 1, start_timeout=0.5)
    with pytest.raises(RuntimeError, match=f"no room .* needs 5 CPU, and .* of {CPUS} are free"):
        list(remote(range(4), executor=executor, num_workers="auto"))


def test_a_node_that_lacks_a_module_says_so(tmp_path):
    (tmp_path / "cloudpickle.py").write_text("raise ImportError('not on this node')")
    executor = RayExecutor(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    with pytest.raises(RuntimeError, match=r"(?s)Every node needs feedline.*not on this node"):
        list(remote(range(4), executor=executor))


def test_workers_that_find_no_room_hold_nothing_up():
    executor = RayExecutor(num_cpus=CPUS)
    with remote(range(12), 3, num_workers=3, executor=executor, persistent_workers=True) as loader:
        assert lists(loader) == np.arange(12).reshape(4, 3).tolist()
        loader._feedline_engine.epochs._idle._pool._start_timeout = 0.01
        with pytest.warns(RuntimeWarning, match="2 of 3 workers found no room"):
            assert len(lists(loader)) == 4


def test_a_stream_opens_with_no_more_workers_than_fit():
    options = {"lanes": 4, "count": 1}
    got = epochs(StatefulStream(30), 2, executor=RayExecutor(num_cpus=CPUS), **options)
    assert got == epochs(StatefulStream(30), 2, num_workers=0, **options)


def test_the_tuner_grows_the_pool_to_the_room_in_the_cluster():
    dataset = Calls(1_000_000, lambda i: time.sleep(0.03) or os.getpid())
    pids, deadline = set(), time.monotonic() + 90
    with remote(dataset, num_workers="auto") as loader:
        for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, loader):
            pids.add(batch.item())
            if len(pids) == CPUS - 1:
                break
        assert loader.report().num_workers == len(pids) == CPUS - 1


def test_an_address_is_connected_to_and_a_shutdown_is_noticed(cluster):
    source = f"""
        import numpy as np, pytest, ray, feedline
        from feedline.remote import RayExecutor

        rows = np.ones((9, 100_000))
        with pytest.raises(ConnectionError, match="Call ray.init first"):
            iter(feedline.DataLoader(rows, executor=RayExecutor()))
        executor = RayExecutor({cluster.address_info["gcs_address"]!r})
        batches = iter(feedline.DataLoader(rows, num_workers=1, executor=executor))
        kept = next(batches)
        ray.shutdown()
        with pytest.raises(ConnectionError, match="Ray was shut down"):
            list(batches)
        print(ray.is_initialized(), kept.sum())
    """
    assert output_of(source).endswith("False 100000.0\n")


@pytest.mark.parametrize(("listens", "why"), [(False, "refused"), (True, "not Ray's head node")])
def test_an_unreachable_cluster_is_an_error_at_once(listens, why, monkeypatch):
    def answer_like_a_web_server():
        with server.accept()[0] as client:
            client.recv(100)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as server, monkeypatch.context() as patch:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        if listens:
            server.listen()
            threading.Thread(target=answer_like_a_web_server).start()
        patch.setattr(ray, "is_initialized", lambda: False)
        with pytest.raises(ConnectionError, match=f"Cannot reach .* at {address}: .*{why}"):
            iter(remote(range(4), executor=RayExecutor(address)))


def test_ray_train_workers_each_get_their_shard(tmp_path):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def train_loop():
        rank = train.get_context().get_world_rank()
        for name, executor in (("local", None), ("remote", RayExecutor())):
            options = {"shard": "auto", "num_workers": 1, "executor": executor}
            with feedline.DataLoader(range(40), 4, shuffle=True, **options) as loader:
                np.save(tmp_path / f"{name}{rank}", lists(loader))

    DataParallelTrainer(
        train_loop,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    for rank, name in itertools.product(range(2), ("local", "remote")):
        expected = feedline.DataLoader(range(40), 4, shuffle=True, shard=(rank, 2), num_workers=0)
        assert np.load(tmp_path / f"{name}{rank}.npy").tolist() == lists(expected)
