"""A pool that has grown too large loses no sample."""

import os
import time

import pytest

from feedline import DataLoader
from tests.support import Calls, Stream, output_of

pytestmark = pytest.mark.linux


class Database:
    """Allows each of a few processes a connection, for as long as it lives."""

    def __init__(self, folder, connections, bad=(), error=ValueError):
        self.folder, self.connections, self.bad, self.error = folder, connections, bad, error
        self.connection = None

    def connect(self, *_):
        import fcntl

        for number in range(self.connections):
            fd = os.open(self.folder / str(number), os.O_CREAT | os.O_RDWR)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.connection = fd
                return
            except OSError:
                os.close(fd)
        raise ConnectionError("too many connections")

    def __len__(self):
        return 600

    def __getitem__(self, index):
        if self.connection is None:
            self.connect()
        if index in self.bad:
            raise self.error
        time.sleep(0.005)
        return index


def samples(loader):
    return [index for batch in loader for index in batch.tolist()]


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"worker_init_fn": True}], ids=str)
def test_the_pool_goes_back_to_a_size_that_works(tmp_path, options):
    dataset = Database(tmp_path, 5)
    if "worker_init_fn" in options:
        options = {"worker_init_fn": dataset.connect}
    with DataLoader(dataset, 4, max_workers=8, **options) as loader:
        assert samples(loader) == list(range(600))
        assert "Going back from 8 workers to 4: samples raised ConnectionError" in str(
            loader.report()
        )


@pytest.mark.parametrize("error", [ValueError, ConnectionError])
def test_only_samples_that_are_really_bad_are_skipped(tmp_path, error):
    bad = range(1, 600, 50)
    with DataLoader(Database(tmp_path, 5, bad, error), 4, max_workers=8, on_error="skip") as loader:
        assert samples(loader) == [index for index in range(600) if index not in bad]


def test_a_sample_that_is_really_bad_raises_and_caps_nothing(tmp_path):
    with DataLoader(Database(tmp_path, 99, [400]), 4, max_workers=8) as loader:
        batches = iter(loader)
        assert samples(next(batches) for _ in range(100)) == list(range(400))
        with pytest.raises(ValueError, match="sample 400"):
            next(batches)
        assert samples(batches) == list(range(404, 600))
        assert not loader.report().to_dict()["faults"]


def test_a_count_that_the_user_chose_is_not_changed(tmp_path):
    with pytest.raises(ConnectionError):
        list(DataLoader(Database(tmp_path, 1), 4, num_workers=2))


@pytest.mark.parametrize("limit", ["files", "threads"])
def test_workers_that_cannot_start_are_done_without(limit):
    source = f"""
        import resource, time, psutil
        from feedline import DataLoader
        from tests.support import Calls

        if "{limit}" == "files":
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            held = [open("/dev/null") for _ in range(42)]
        else:
            size = psutil.Process().memory_info().vms + (300 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
        dataset = Calls(800, lambda i: time.sleep(0.004) or i, "{limit}" == "threads")
        loader = DataLoader(dataset, 4)
        assert [i for batch in loader for i in batch] == list(range(800))
        print(loader.report())
    """
    assert "Going back from" in output_of(source)


def test_a_dataset_that_fails_only_in_workers_goes_back_to_none():
    trainer = os.getpid()

    def load(index):
        assert os.getpid() == trainer
        sum(range(20_000))
        return index

    loader = DataLoader(Calls(2000, load, thread_safe=True), 4, worker_mode="process")
    assert samples(loader) == list(range(2000))


def test_a_retry_sees_the_dataset_as_it_was_when_the_epoch_began():
    level = [0]
    loader = DataLoader(Calls(200, lambda i: level[0] // (i != 100)), 4, on_error="skip")
    for batch in loader:
        assert not batch.any()
        level[0] = 1


def test_lanes_that_cannot_begin_get_fewer_workers(tmp_path):
    class Rows(Stream):
        def __iter__(self):
            if database.connection is None:
                database.connect()
            return super().__iter__()

    database = Database(tmp_path, 2)
    assert sorted(samples(DataLoader(Rows(40), 2, lanes=4))) == list(range(40))
