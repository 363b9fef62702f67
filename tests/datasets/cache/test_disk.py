"""A cache in a folder serves later runs, and nothing that happens to it changes a sample."""

import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import ArrayDataset, CachedDataset, ImageFolder, MappedDataset, Subset
from feedline.datasets._cache import store
from feedline.datasets._cache.shared_file import SharedFile
from tests.datasets.cache.counted import Counted, Pair, Record, of_every_kind, picture, read_all
from tests.support import Calls, epochs, first_time, output_of, script

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")

FILE = "feedline-samples.cache"
COMPARED = [0, 3, 6, 9, 13, 16, 19, 23]
PICTURES = read_all(Calls(24, picture))


def test_a_later_run_reads_only_the_samples_that_it_compares(source, folder):
    read_all(CachedDataset(source, path=folder))
    assert source.reads() == list(range(24))
    assert read_all(CachedDataset(source, path=folder)) == PICTURES
    assert source.reads() == COMPARED


def test_the_frozen_sample_of_format_1_is_still_served(tmp_path, folder):
    shutil.copytree(Path(__file__).parent / "frozen", folder)
    source = Counted(tmp_path / "log", 10, of_every_kind)
    source.names, source.labels = list("abcdefghij"), np.arange(10, dtype="<i2")
    cached = CachedDataset(source, path=folder)
    source.reads()
    assert read_all(cached) == read_all(Calls(10, of_every_kind))
    assert not source.reads()
    source.names[4] = "other"
    with pytest.raises(ValueError, match="names differs"):
        CachedDataset(source, path=folder)


class Labelled:
    def __init__(self, labels, scale=1):
        self.labels, self.scale = labels, scale

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return int(self.labels[index]) * self.scale


LABELS = list(range(100))
RELABELLED = [*LABELS[:50], 0, *LABELS[51:]]  # Sample 50 isn't among those that are compared.


@pytest.mark.parametrize(
    ("make", "other", "named"),
    [
        (Labelled, LABELS[:99], "that had 100 samples, and this dataset has 99"),
        (lambda labels: Labelled(LABELS, scale=1 + (labels != LABELS)), [], "sample 14 differs"),
        (Labelled, RELABELLED, "dataset.labels differs"),
        (lambda labels: Labelled(np.array(labels)), RELABELLED, "dataset.labels differs"),
        (lambda labels: ArrayDataset(np.array(labels)), RELABELLED, "arrays[0] differs"),
        (lambda labels: MappedDataset(list(labels), str), RELABELLED, "datasets[0] differs"),
        (lambda labels: Subset(Labelled(labels), range(40, 60)), RELABELLED, "labels differs"),
        (lambda labels: dict(enumerate(labels)), RELABELLED, "dataset differs"),
        (lambda labels: [Pair(label, 0) for label in labels], RELABELLED, "dataset differs"),
        (lambda labels: list(map(Record, labels)), RELABELLED, "dataset differs"),
        (lambda labels: Labelled(labels or range(100)), None, "labels is in only one of"),
        (lambda labels: Subset(range(100), labels), RELABELLED, "choice of samples differs"),
    ],
)
def test_a_folder_filled_from_other_data_is_refused_by_name(folder, make, other, named):
    CachedDataset(make(LABELS), path=folder)
    CachedDataset(make(list(LABELS)), path=folder)
    before = (folder / FILE).read_bytes()
    with pytest.raises(ValueError, match=f"{re.escape(str(folder))} .*{re.escape(named)}"):
        CachedDataset(make(other), path=folder)
    assert (folder / FILE).read_bytes() == before


@pytest.fixture
def photos(tmp_path):
    (root := tmp_path / "photos" / "cat").mkdir(parents=True)
    for number in range(24):
        PIL.Image.new("RGB", (2, 2), number).save(root / f"{number:02}.bmp")
    return sorted(root.iterdir())


@pytest.mark.parametrize(
    "make",
    [
        lambda files: ImageFolder(files[0].parents[1]),
        lambda files: MappedDataset(files, Path.read_bytes),
        lambda files: MappedDataset(np.array(files, str), lambda name: Path(name).read_bytes()),
        lambda files: MappedDataset([(0, f) for f in files], lambda row: row[1].read_bytes()),
        lambda files: ArrayDataset(np.memmap(files[1], mode="r", shape=24)),
    ],
    ids=["ImageFolder", "paths", "array of paths", "records", "memory map"],
)
def test_a_file_that_was_replaced_under_its_name_is_noticed(folder, photos, make):
    CachedDataset(make(photos), path=folder)
    CachedDataset(make(photos), path=folder)
    data = photos[1].read_bytes()  # It isn't among the samples that are compared.
    photos[1].write_bytes(data + b"more")
    with pytest.raises(ValueError, match="size or date of a file"):
        CachedDataset(make(photos), path=folder)


def test_an_image_folders_samples_may_be_looked_at_but_not_changed(folder, photos):
    CachedDataset(images := ImageFolder(photos[0].parents[1]), path=folder)
    assert "samples" not in vars(images)
    path, label = images.samples[1]
    CachedDataset(images, path=folder)
    images.samples[1] = path, label + 1
    with pytest.raises(ValueError, match=r"dataset\.samples differs"):
        CachedDataset(images, path=folder)


def test_a_dataset_that_sets_itself_up_on_its_first_read_can_be_wrapped_again(folder):
    class Lazy(Labelled):
        def __getitem__(self, index):
            return vars(self).setdefault("squares", np.square(self.labels))[index]

    CachedDataset(dataset := Lazy(LABELS), path=folder)
    assert CachedDataset(dataset, path=folder)._status().samples == 8


@pytest.mark.parametrize(
    ("contents", "problem"),
    [
        (b"my notes", "is not a cache"),
        (b"feedline sample cache 2\n" + bytes(99), "is in a format that"),
        (b"feedline sample cache 1\n" + b"\xff" * 99, "has a damaged header"),
        (b"feedline sample cache 1\n", "has a damaged header"),
    ],
)
def test_a_file_that_it_cannot_read_is_refused_and_left_alone(source, folder, contents, problem):
    folder.mkdir()
    (folder / FILE).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{FILE} {problem}"):
        CachedDataset(source, path=folder)
    assert (folder / FILE).read_bytes() == contents


def test_other_files_in_the_folder_are_left_alone(source, tmp_path):
    (tmp_path / "original.jpg").write_bytes(b"precious")
    read_all(CachedDataset(source, path=tmp_path, max_bytes=5000))
    assert sorted(os.listdir(tmp_path)) == [FILE, "log", "original.jpg"]
    assert (tmp_path / "original.jpg").read_bytes() == b"precious"


def test_a_dataset_that_cannot_be_identified_leaves_no_file(folder):
    state = random.getstate()
    with pytest.warns(UserWarning, match="random numbers|identify"):
        CachedDataset(Calls(24, lambda _: random.random()), path=folder)
    assert random.getstate() == state
    with pytest.raises(ZeroDivisionError, match="while CachedDataset read sample 0"):
        CachedDataset(Calls(24, lambda index: index / 0), path=folder)
    assert not folder.exists()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 600) | st.integers(0, 26_000), st.none() | st.binary(min_size=1))
def test_a_damaged_entry_is_read_again_and_then_kept(offset, garbage):
    with tempfile.TemporaryDirectory() as folder:
        read_all(cached := CachedDataset(Calls(24, picture), path=folder))
        with open(Path(folder, FILE), "r+b") as file:
            file.seek(cached._store._index_start + offset)
            file.truncate() if garbage is None else file.write(garbage)
        later = CachedDataset(Calls(24, picture), path=folder)
        assert read_all(later) == PICTURES
        misses = later._status().misses
        assert read_all(later) == PICTURES
        assert later._status().misses == misses
        del cached, later  # Windows can't delete an open file.


def die_in_mid_write(flag, write, file, offset, data):
    if len(data) > 1000 and first_time(flag):
        write(file, offset, data[:500])
        os.kill(os.getpid(), signal.SIGKILL)
    write(file, offset, data)


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*(died|killed)")
def test_a_worker_killed_in_mid_write_spoils_nothing(source, path, tmp_path, monkeypatch):
    cached = CachedDataset(source, path=path)
    dying = partial(die_in_mid_write, tmp_path / "died", SharedFile.write)
    monkeypatch.setattr(SharedFile, "write", lambda *arguments: dying(*arguments))
    batches = epochs(cached, 4, num_workers=2, worker_mode="process")
    assert (tmp_path / "died").exists()
    assert len(source.reads()) == 24 + 1
    assert batches == epochs(source, 4, num_workers=0)


@pytest.mark.posix
def test_a_full_disk_costs_only_speed(folder):
    lines = output_of(f"""
        import resource, warnings
        from feedline.datasets import CachedDataset
        from tests.datasets.cache.counted import picture, read_all
        from tests.support import Calls

        warnings.showwarning = lambda message, *_: print(message)
        source, none = Calls(200, picture), resource.RLIM_INFINITY
        for limit in (100_000, none):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, none))
            cached = CachedDataset(source, path={str(folder)!r})
            assert read_all(cached) == read_all(cached) == read_all(source)
            print(cached._status().samples, cached._status().damaged)
        """).splitlines()
    assert f"can't write to {folder}: File too large" in lines[0]
    assert 80 < int(lines[1].split()[0]) < 100
    assert lines[2] == "200 0"


def test_jobs_that_start_at_once_fill_one_cache(folder):
    job = f"""
        import random
        from feedline.datasets import CachedDataset
        from tests.support import Calls

        print(flush=True)
        input()
        cached = CachedDataset(Calls(2000, lambda index: bytes(index)), path={str(folder)!r})
        assert all(cached[index] == bytes(index) for index in random.sample(range(2000), 2000))
        """
    jobs = [script(job, stdin=subprocess.PIPE) for _ in range(3)]
    for each in jobs:
        each.stdout.readline()
    for each in jobs:
        print(file=each.stdin, flush=True)
    assert [(each.communicate()[1], each.returncode) for each in jobs] == [("", 0)] * 3
    alone = CachedDataset(Calls(2000, bytes), path=folder / "alone")
    cached = CachedDataset(Calls(2000, bytes), path=folder)
    assert read_all(cached) == read_all(alone)
    status = cached._status()
    assert (status.hits, status.samples, status.nbytes) == (2000, 2000, alone._status().nbytes)


@pytest.mark.posix
def test_a_suspended_job_that_holds_the_lock_stops_nobody(source, folder, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT", 0.01)
    cached = CachedDataset(source, path=folder)
    holder = script(
        f"""
        import fcntl
        fcntl.lockf(file := open({str(folder / FILE)!r}, "r+"), fcntl.LOCK_EX)
        print(flush=True)
        input()
        """,
        stdin=subprocess.PIPE,
    )
    holder.stdout.readline()
    with pytest.warns(UserWarning, match="holds the lock"):
        assert read_all(cached) == PICTURES
    holder.communicate("\n")
    assert read_all(cached) == PICTURES
    assert cached._status().samples == 24
