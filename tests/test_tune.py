import logging
import random
import time

import numpy as np
import psutil
import pytest

import feedline
from feedline._tune import config
from feedline.samplers import DistributedBatchSampler

QUICK = {"tuning_steps": 8, "max_workers": 2}


class Waiting:
    def __init__(self, length=100_000, latency=0.01):
        self.length, self.latency = length, latency

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.latency)
        return index


class Logged(Waiting):
    """Writes down each index that is read, in whichever process."""

    def __init__(self, path, length=100_000):
        super().__init__(length)
        self.path = path

    def __getitem__(self, index):
        with self.path.open("a") as file:
            print(index, file=file)
        return index

    def read(self):
        return [int(line) for line in self.path.read_text().split()]


class Drawing(Waiting):
    thread_safe = True

    def __getitem__(self, index):
        import torch

        return random.random() + np.random.rand() + torch.rand(()).item()


class Stream:
    def __init__(self, length=400):
        self.rows = range(length)

    def __iter__(self):
        info = feedline.get_worker_info()
        for index in self.rows[info.id :: info.num_workers] if info else self.rows:
            time.sleep(0.005)
            yield index


def counts(tuning):
    return [row.num_workers for row in tuning.table]


def test_data_that_waits_gets_more_workers_than_cores_and_none_is_left():
    before = set(psutil.Process().children(recursive=True))
    tuning = feedline.tune(Waiting(), 4, max_workers=8, tuning_steps=24, time_budget=60)
    assert max(counts(tuning)) == 8
    assert tuning.num_workers > 1
    for row in tuning.table:
        assert row.memory > 0
        assert row.batches <= 3 * 24
    assert 0 not in counts(tuning)  # it isn't known to be safe in the trainer
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_slow_step_needs_one_worker():
    tuning = feedline.tune(Waiting(), 2, step_time=30, tuning_steps=4)
    assert tuning.num_workers == 1
    assert tuning.table[0].loop_samples_per_second == pytest.approx(2 / 30, rel=0.05)


def test_arrays_that_feed_the_step_need_no_workers():
    dataset = feedline.datasets.ArrayDataset(np.arange(10_000))
    assert feedline.tune(dataset, 4, step_time=30, **QUICK).num_workers == 0


def test_the_subset_is_small_and_drawn_from_the_whole_dataset(tmp_path):
    dataset = Logged(tmp_path / "read")
    feedline.tune(dataset, 4, **QUICK)
    assert len(dataset.read()) < 20_000
    assert min(dataset.read()) < 25_000 < 75_000 < max(dataset.read())


def test_the_trainers_random_state_is_left_as_it_was():
    import torch

    def draws(tune):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if tune:
            sampler = torch.utils.data.RandomSampler(range(100))
            assert 0 in counts(feedline.tune(Drawing(100), 4, sampler=sampler, **QUICK))
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(tune=True) == draws(tune=False)


def test_a_custom_sampler_chooses_the_subset_and_is_left_as_it_was(tmp_path):
    class Evens:
        def __init__(self):
            self.generator, self.passes = np.random.default_rng(0), 0

        def __iter__(self):
            self.passes += 1
            return iter(2 * self.generator.permutation(500))

    dataset, sampler = Logged(tmp_path / "read"), Evens()
    feedline.tune(dataset, 4, sampler=sampler, **QUICK)
    assert {index % 2 for index in dataset.read()} == {0}
    assert sampler.passes == 0
    assert list(sampler) == list(Evens())


def test_a_distributed_sampler_is_left_as_it_was():
    def make():
        return DistributedBatchSampler(range(400), 4, num_replicas=2, rank=1, shuffle=True, seed=0)

    sampler = make()
    assert counts(feedline.tune(Waiting(400, 0.001), batch_sampler=sampler, **QUICK)) == [1, 2]
    assert list(sampler) == list(make())


def test_a_stream_gets_at_most_a_worker_per_lane():
    assert max(counts(feedline.tune(Stream(), 4, tuning_steps=8))) == 1
    tuning = feedline.tune(Stream(), 4, lanes=4, tuning_steps=24)
    assert max(counts(tuning)) == 4


def test_one_shot_iterators_are_refused_rather_than_consumed():
    samples, indices = iter(range(100)), iter(range(100))
    with pytest.raises(TypeError, match="iterator"):
        feedline.tune(samples, 4)
    with pytest.raises(TypeError, match="iterator"):
        feedline.tune(Waiting(), 4, sampler=indices)
    assert next(samples) == next(indices) == 0


def test_a_dataset_of_one_batch_can_be_timed_but_an_empty_one_cannot():
    assert feedline.tune(Waiting(3), 4).num_workers == 1
    with pytest.raises(ValueError, match="no batches"):
        feedline.tune(Waiting(0), 4)
    with pytest.raises(ValueError, match="no batches"):
        feedline.tune(Stream(0), 4)


def test_a_batch_slower_than_the_budget_is_not_waited_for():
    with pytest.raises(ValueError, match=r"time budget of 0\.3 s"):
        feedline.tune(Waiting(latency=3600), time_budget=0.3)


def test_the_datasets_own_error_comes_through():
    class WorkerFailure(Waiting):
        def __getitem__(self, index):
            raise KeyError("no such label")

    with pytest.raises(KeyError, match="no such label"):
        feedline.tune(WorkerFailure())


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("step_time", -1, ValueError),
        ("step_time", "0.1", TypeError),
        ("step_time", float("nan"), ValueError),
        ("time_budget", 0, ValueError),
        ("tuning_steps", 0, ValueError),
        ("num_workers", 2, TypeError),
        ("batch_size", 0, ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=name):
        feedline.tune(Waiting(), **{name: value})


def test_a_memory_limit_may_be_text():
    assert counts(feedline.tune(Waiting(), tuning_steps=4, memory_limit="1 kB")) == [1]


def test_progress_goes_to_standard_error(capsys):
    feedline.tune(Waiting(), progress=True, **QUICK)
    printed = capsys.readouterr()
    assert "Timing 2 workers" in printed.err
    assert not printed.out


def test_the_switch_changes_a_fixed_count_but_not_the_batches(monkeypatch, caplog):
    def epoch():
        options = {"num_workers": 1, "max_workers": 4, "seed": 0}
        with feedline.DataLoader(Waiting(96), 2, shuffle=True, **options) as loader:
            return [batch.tolist() for batch in loader], loader.report()

    monkeypatch.setattr(config, "_configured", None)
    plain, _ = epoch()
    monkeypatch.setenv("FEEDLINE_AUTOTUNE", "1")
    with caplog.at_level(logging.DEBUG, "feedline"):
        tuned, report = epoch()
    assert tuned == plain
    assert report.num_workers > 1
    assert report.to_dict()["samples"] == 96
    assert "timed on a subset" in caplog.text
    assert "2 workers, as asked" not in caplog.text  # the trials keep quiet
