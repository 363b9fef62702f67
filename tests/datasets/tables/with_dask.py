"""Dask frames. test_isolated.py runs these in a network namespace."""

import json
import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from bench import loopback
from feedline import DataLoader
from feedline.datasets import ParquetDataset, TableDataset
from tests.datasets.tables.files import Runs, flat, ids, load, plain

SHUFFLED = {"shuffle": True, "shuffle_buffer": 20}
PROCESSES = {"num_workers": 1, "worker_mode": "process"}


@pytest.fixture(scope="module")
def cluster():
    loopback.require()
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **addresses) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def frame_of(sizes, log=os.devnull):
    """Computing a partition notes its first id and the process in `log`."""

    def partition(start, stop):
        with open(log, "a") as file:
            print(start, os.getpid(), file=file)
        return pd.DataFrame({"id": np.arange(start, stop), "x": np.arange(start, stop) / 2})

    edges = np.cumsum([0, *sizes]).tolist()
    return dd.from_map(partition, edges[:-1], edges[1:], meta={"id": "i8", "x": "f8"})


def noted(log):
    entries = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
    log.unlink()
    return entries


def test_without_a_cluster_partitions_are_computed_as_they_are_needed(tmp_path):
    dataset = TableDataset(frame_of([10, 0, 7, 13], log := tmp_path / "log"))
    assert len(noted(log)) == 4
    assert next(iter(dataset))["id"].tolist() == list(range(10))
    assert noted(log) == [(0, os.getpid())]
    expected = ids(load(TableDataset(Runs([10, 7, 13])), 4, **SHUFFLED))
    assert ids(load(dataset, 4, **SHUFFLED, **PROCESSES)) == expected


def test_with_a_cluster_all_computing_is_done_there(client, tmp_path):
    dataset = TableDataset(frame_of([10] * 6, log := tmp_path / "log"))
    expected = ids(load(TableDataset(Runs([10] * 6)), 4, **SHUFFLED))
    for workers in ({}, {"num_workers": 2, "worker_mode": "thread"}, PROCESSES):
        assert ids(load(dataset, 4, **SHUFFLED, **workers)) == expected
        assert {pid for _, pid in noted(log)} == set(client.run(os.getpid).values())
    assert client.submit(abs, -1, pure=False).result() == 1
    assert client.run(lambda: "feedline" in __import__("sys").modules).popitem()[1] is False


def test_a_frame_that_shuffles_does_it_once_and_resumes(client, tmp_path):
    def make(**options):
        frame = frame_of([10] * 6, tmp_path / "log")
        frame = frame.assign(key=frame.id % 5).shuffle("key")
        return DataLoader(TableDataset(frame), 7, seed=1, **SHUFFLED, **options)

    first, second = make(num_workers=0), make(**PROCESSES)
    noted(tmp_path / "log")
    batches = iter(first)
    had = [next(batches)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest = list(batches)
    assert ids(second) == ids(rest)
    assert sorted(flat(had + rest)) == list(range(60))
    assert not (tmp_path / "log").exists()


def test_a_closed_client_is_an_error(cluster):
    with Client(cluster):
        dataset = TableDataset(frame_of([3]))
    with pytest.raises(RuntimeError, match="has been closed"):
        load(dataset)


def test_a_partition_that_changes_is_an_error():
    frame = frame_of([50]).map_partitions(lambda rows: rows.sample(frac=1))
    with pytest.raises(RuntimeError, match=r"came out differently.*partition 0"):
        load(TableDataset(frame))


def test_a_checkpoint_for_other_rows_is_refused():
    state = DataLoader(TableDataset(frame_of([5])), 2).state_dict()
    with pytest.raises(ValueError, match="snapshot"):
        DataLoader(TableDataset(frame_of([5]) + 1), 2).load_state_dict(state)


def test_options_types_and_files_as_dask_writes_them(tmp_path):
    data = pd.DataFrame({"id": range(6), "s": list("abcdef"), "p": [0, 0, 0, 1, 1, 1]})
    frame = dd.from_pandas(data, 3)
    assert plain(load(TableDataset(frame[frame.id > 1], ["s"], [("p", "=", 1)], 2))) == [
        {"s": ["d", "e"]}
    ]
    assert sorted(flat(TableDataset(frame.set_index("id")))) == list(range(6))
    lists = frame.map_partitions(
        lambda rows: rows.assign(v=[[i, -i] for i in rows.id]),
        meta=data[:0].assign(v=[]).astype({"v": object}),
    )
    assert load(TableDataset(lists))[0]["v"].tolist() == [[i, -i] for i in range(6)]
    frame.to_parquet(tmp_path, partition_on="p", write_index=False, write_metadata_file=True)
    expected = [data.to_dict("list")]
    assert plain(load(ParquetDataset(tmp_path))) == expected
    assert plain(load(TableDataset(dd.read_parquet(tmp_path)))) == expected
