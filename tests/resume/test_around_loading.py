"""What scripts do before and after `load_state_dict`, and what a refusal leaves behind."""

import os
import warnings
from itertools import islice

import numpy as np
import paddle
import pytest
import torch
from torch.utils import data

import feedline.paddle
import feedline.torch
from feedline import DataLoader
from feedline._loader import checkpoint
from tests.drop_ins.cases import run_offline
from tests.exact.datasets import Pairs
from tests.resume.checks import saved
from tests.support import StatefulStream, lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*replayed", "ignore:.*fork")

KEYS = list(range(16))


def after(steps, loader):
    lists(islice(loader, steps))
    return saved(loader)


def with_sampler(name):
    if name == "paddle":
        sampler = paddle.io.DistributedBatchSampler(KEYS, 2, 2, 0, shuffle=True)
        return feedline.paddle.DataLoader(KEYS, batch_sampler=sampler), sampler
    cls = DataLoader if name == "native" else feedline.torch.DataLoader
    if name == "ours":
        sampler = feedline.samplers.DistributedBatchSampler(KEYS, 2, 2, 0, shuffle=True)
        return cls(KEYS, batch_sampler=sampler), sampler
    return cls(KEYS, 2, sampler=(sampler := data.DistributedSampler(KEYS, 2, 0))), sampler


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("owner", [0, 1], ids=["loader", "sampler"])
@pytest.mark.parametrize("name", ["native", "torch", "ours", "paddle"])
def test_set_epoch_after_a_resume_starts_a_later_epoch_in_full(name, owner, steps):
    def epoch(number, state=None):
        pair = with_sampler(name)
        if state:
            pair[0].load_state_dict(state)
        pair[owner].set_epoch(number)
        return pair[0]

    state = after(steps, epoch(3))
    assert lists(epoch(4, state)) == lists(epoch(4))
    assert lists(epoch(3, state)) == lists(epoch(3))[steps:]


@pytest.mark.parametrize("cls", [DataLoader, feedline.torch.DataLoader])
def test_a_samplers_generator_goes_on_when_the_rest_of_an_epoch_is_skipped(cls):
    def build():
        sampler = data.RandomSampler(KEYS, generator=torch.Generator().manual_seed(0))
        return cls(KEYS, 4, sampler=sampler, num_workers=0)

    whole, resumed = build(), build()
    for _ in whole:
        state = saved(whole)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert lists(resumed) == lists(whole)


@pytest.mark.parametrize("cls", [DataLoader, feedline.torch.DataLoader])
def test_a_look_at_one_batch_after_loading_is_warned_of(cls):
    loader, state = cls(KEYS, 2, num_workers=0), after(2, cls(KEYS, 2, num_workers=0))
    loader.load_state_dict(state)
    next(iter(loader))
    with pytest.warns(UserWarning, match=r"call load_state_dict\(\) again"):
        iter(loader)
    loader.load_state_dict(state)
    next(iter(loader))
    loader.load_state_dict(state)
    assert [len(lists(loader)), len(lists(loader))] == [6, 8]


@pytest.mark.parametrize("is_left", [False, True])
def test_changing_num_workers_in_mid_epoch_keeps_the_position(is_left):
    loader, resumed = (feedline.torch.DataLoader(KEYS, 2) for _ in range(2))
    batches = iter(loader)
    next(batches)
    if is_left:
        del batches
    loader.num_workers, loader.prefetch_factor = 1, 2
    resumed.load_state_dict(loader.state_dict())
    assert len(lists(resumed)) == 7


class Grows:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4 + 2 * self.epoch

    def __getitem__(self, index):
        return index


def test_a_loader_goes_back_to_before_its_first_batch_though_set_epoch_changes_the_length():
    loader = DataLoader(Grows(), 4, num_workers=0)
    start, _ = saved(loader), [lists(loader), lists(loader)]
    with pytest.warns(UserWarning, match="later epochs"):
        loader.load_state_dict(start)
    assert lists(loader) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("other", [{"shuffle": True}, {"seed": 2}, {"drop_last": True}])
def test_a_refused_checkpoint_makes_no_call_of_set_epoch(other):
    def build(**options):
        return DataLoader(Pairs(), 4, **{"seed": 1, "num_workers": 0, **options})

    refusing, fresh = build(**other), build(**other)
    with pytest.raises(ValueError, match=next(iter(other)).replace("shuffle", "order")):
        refusing.load_state_dict(after(1, build()))
    assert refusing.dataset.y == list(range(12))
    assert lists(refusing) == lists(fresh)


def test_a_dataset_of_another_length_is_refused_before_its_set_epoch_is_called():
    class Longer(Grows):
        def __len__(self):
            return super().__len__() + 1

    before, refusing = DataLoader(Grows(), num_workers=0), DataLoader(Longer(), num_workers=0)
    before.set_epoch(2)
    with pytest.raises(ValueError, match="dataset_length was 8 and is now 9"):
        refusing.load_state_dict(after(1, before))
    assert refusing.dataset.epoch == 0


def test_a_refused_checkpoint_leaves_a_table_at_its_snapshot(tmp_path):
    import deltalake

    from tests.datasets.tables.files import numbered

    def build(**options):
        table = feedline.datasets.TableDataset(deltalake.DeltaTable(tmp_path))
        return DataLoader(table, 2, num_workers=0, **options)

    deltalake.write_deltalake(tmp_path, numbered(0, 4))
    state = saved(build(shuffle=True))
    deltalake.write_deltalake(tmp_path, numbered(4, 10), mode="append")
    refusing = build()
    with pytest.raises(ValueError, match="shuffle_buffer"):
        refusing.load_state_dict(state)
    assert len(refusing.dataset) == 10
    assert len(list(refusing)) == 5


@pytest.mark.parametrize("cls", [DataLoader, feedline.torch.DataLoader])
def test_a_sampler_that_gives_other_keys_is_refused_on_loading_and_left_as_it_was(cls):
    def build(seed):
        sampler = data.DistributedSampler(KEYS, 2, 0, seed=0)
        sampler.dataset, sampler.shuffle = KEYS, bool(seed)
        return cls(KEYS, 2, sampler=sampler, num_workers=0)

    before, refusing = build(0), build(1)
    before.set_epoch(3)
    with pytest.raises(ValueError, match="gave other keys"):
        refusing.load_state_dict(after(2, before))
    assert (refusing.epoch, refusing.sampler.epoch) == (0, 0)
    assert lists(refusing) == lists(build(1))


def test_a_checkpoint_from_under_other_rules_says_so():
    state = after(1, feedline.torch.DataLoader(KEYS, 2, shuffle=True))
    with pytest.raises(ValueError, match="one follows feedline's rules"):
        feedline.torch.DataLoader(KEYS, 2, shuffle=True, seed=0).load_state_dict(state)


def test_what_cant_change_its_shape_says_why():
    def refusal(cls, build):
        with pytest.raises(ValueError, match="world_size was 2 and is now 3") as caught:
            cls(KEYS, **build(3)).load_state_dict(after(1, cls(KEYS, **build(2))))
        return str(caught.value)

    class Halves(data.DistributedSampler):
        def __iter__(self):
            return iter(range(self.rank, 16, self.num_replicas))

    def build(world):
        return {"sampler": Halves(KEYS, world, 0), "num_workers": 0}

    assert "Use shard=" in refusal(DataLoader, build)
    assert "between two epochs" in refusal(feedline.torch.DataLoader, build)


def test_a_batch_sampler_that_is_passed_as_the_sampler_cant_change_its_size():
    def build(size):
        sampler = data.BatchSampler(KEYS, size, drop_last=False)
        return feedline.torch.DataLoader(np.array(KEYS), None, sampler=sampler)

    with pytest.raises(ValueError, match="batch_size was 2 and is now 3"):
        build(3).load_state_dict(after(2, build(2)))


@pytest.mark.parametrize("cls", [DataLoader, feedline.torch.DataLoader])
def test_a_stream_that_may_divide_itself_changes_its_ranks_only_between_epochs(cls, monkeypatch):
    class Share(data.IterableDataset):
        def __iter__(self):
            return iter(KEYS[:: int(os.environ["WORLD_SIZE"])])

    warnings.filterwarnings("ignore", ".*nothing divides")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    within, between = (after(steps, cls(Share(), 2, num_workers=0)) for steps in (1, None))
    monkeypatch.setenv("WORLD_SIZE", "4")
    resumed = cls(Share(), 2, num_workers=0)
    with pytest.raises(ValueError, match="number of ranks was 2 and is now 4"):
        resumed.load_state_dict(within)
    resumed.load_state_dict(between)
    assert lists(resumed) == [[0, 4], [8, 12]]


def test_a_seeded_script_that_restores_no_generator_is_told_that_its_order_repeats():
    def build():
        torch.manual_seed(0)
        return feedline.torch.DataLoader(KEYS, 2, shuffle=True)

    first = lists(whole := build())
    state, generator, second = saved(whole), torch.get_rng_state(), lists(whole)
    (resumed := build()).load_state_dict(state)
    with pytest.warns(UserWarning, match=r"torch.get_rng_state\(\)"):
        assert lists(resumed) == first
    (resumed := build()).load_state_dict(state)
    torch.set_rng_state(generator)
    assert lists(resumed) == second


@pytest.mark.parametrize("shard", [None, (0, 1)])
def test_a_list_of_checkpoints_gives_each_rank_its_own(monkeypatch, shard):
    warnings.filterwarnings("ignore", ".*nothing divides")

    def build(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        return DataLoader(StatefulStream(8), 2, num_workers=0, shard=shard)

    states = [after(1 + rank, build(rank)) for rank in range(2)]
    resumed = build(1)
    with pytest.raises(ValueError, match="another rank's stream"):
        resumed.load_state_dict(states[0])
    resumed.load_state_dict(states)
    assert lists(resumed) == [[4, 5], [6, 7]]

    # Older checkpoints have no job size, and with shard=(0, 1) they all have rank 0.
    _, position, fingerprint = checkpoint.read(states[1])
    del fingerprint["job_size"]
    fingerprint["rank"] = 0 if shard else 1
    resumed.load_state_dict(checkpoint.save(position, fingerprint))
    assert lists(resumed) == [[4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:No ccache")
@pytest.mark.parametrize("cls", [DataLoader, feedline.torch.DataLoader, feedline.paddle.DataLoader])
def test_a_checkpoint_survives_the_frameworks_own_files(cls, tmp_path):
    loader, path = cls(np.arange(16), batch_size=2, shuffle=True), str(tmp_path / "file")
    batches = iter(loader)
    next(batches)
    state, rest = {"loader": loader.state_dict()}, lists(batches)
    for save, load in [(torch.save, torch.load), (paddle.save, paddle.load)]:
        save(state, path)
        resumed = cls(np.arange(16), batch_size=2, shuffle=True)
        resumed.load_state_dict(load(path)["loader"])
        assert lists(resumed) == rest


def test_a_job_of_two_by_two_processes_shards_by_group_and_saves_with_torchs_checkpoints(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 4]
    assert run_offline(*launcher, "-m", "tests.resume.four_ranks", tmp_path).count("passed") == 4
