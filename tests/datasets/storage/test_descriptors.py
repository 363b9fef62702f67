"""Datasets under a low limit on open files."""

import errno
import resource
from contextlib import contextmanager

import pytest

from feedline.datasets import TarDataset
from feedline.datasets._storage import descriptors
from tests.datasets.tar.shards import write_numbered
from tests.support import output_of


@pytest.fixture(autouse=True)
def _cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))


@contextmanager
def no_descriptors():
    """Closing a file doesn't help, because the limit is zero."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_many_datasets_and_threads_leave_half_of_the_descriptors_free(tmp_path):
    for name, suffix, mode in [("plain", ".tar", "w"), ("packed", ".tgz", "w:gz")]:
        (tmp_path / name).mkdir()
        write_numbered(tmp_path / name, [1] * 40, suffix, mode=mode)
    output_of(f"""
        import os, random, resource, warnings
        from concurrent.futures import ThreadPoolExecutor
        from feedline.datasets import TarDataset

        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        datasets = [
            TarDataset(os.path.join({str(tmp_path)!r}, name), "cls", decode=decode)
            for name in ("plain", "packed") for decode in (True, False, True)
        ]

        def read(seed):
            rng = random.Random(seed)
            for index in rng.sample(range(40), 6):
                assert int(rng.choice(datasets)[index]["cls"]) == index

        with ThreadPoolExecutor(100) as pool:
            list(pool.map(read, range(100)))
        ours = [open(os.devnull) for _ in range(28)]
        with ThreadPoolExecutor(100) as pool:
            list(pool.map(read, range(100)))
    """)


def test_files_that_are_kept_open_give_way_when_descriptors_run_out(tmp_path):
    write_numbered(tmp_path, [1] * 30, ".tgz", mode="w:gz")
    output_of(f"""
        import contextlib, os, resource
        from feedline.datasets import TarDataset

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset, ours = TarDataset({str(tmp_path)!r}), []
        assert dataset[0]["cls"] == 0
        with contextlib.suppress(OSError):
            while True:
                ours.append(open(os.devnull))
        assert [sample["cls"] for sample in dataset] == list(range(30))
    """)


@pytest.mark.parametrize(("suffix", "mode"), [(".tar", "w"), (".tgz", "w:gz")])
@pytest.mark.parametrize("step", ["folder", "glob", "scan", "read", "map"])
def test_a_shortage_is_not_taken_for_a_missing_or_damaged_file(tmp_path, suffix, mode, step):
    shard = write_numbered(tmp_path, [2], suffix, mode=mode) / f"s-000{suffix}"
    dataset = TarDataset(shard, decode=step != "map")
    descriptors.close_unused()  # The scan has left the shard open.
    paths = {"folder": tmp_path, "glob": tmp_path / "s-*", "scan": shard}.get(step)
    with no_descriptors(), pytest.raises(OSError, match="run out of file descriptors") as caught:
        TarDataset(paths) if paths else dataset[0]
    assert caught.value.errno == errno.EMFILE
    assert int(dataset[1]["cls"]) == 1
