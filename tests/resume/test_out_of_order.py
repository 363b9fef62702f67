"""Checkpoints of a loader with `in_order=False`, whose later batches have passed the first."""

import functools

import pytest
from torch.utils import data

from feedline.torch import DataLoader
from tests.resume.checks import saved
from tests.support import Calls, eventually, lists

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def held_back(flag, index):
    """Each of two ranks waits at its first sample."""
    assert index > 1 or eventually(flag.exists)
    return index


@pytest.fixture(params=["torch's rules", "feedline's"])
def build(request, tmp_path, monkeypatch):
    def build(batch_size=2, rank=0, ranks=1, num_workers=0):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        dataset = Calls(24, functools.partial(held_back, tmp_path / "go"))
        options = {"shard": (rank, ranks), "seed": 0}
        if request.param == "torch's rules":
            options = {"sampler": data.DistributedSampler(dataset, ranks, rank, shuffle=False)}
        return DataLoader(dataset, batch_size, num_workers=num_workers, in_order=False, **options)

    return build


@pytest.fixture
def interrupt(build, tmp_path):
    def interrupt(**shape):
        """The batch that passed the first one, and the state after it."""
        (flag := tmp_path / "go").unlink(missing_ok=True)
        with build(num_workers=2, **shape) as loader:
            early, state = next(batches := iter(loader)).tolist(), saved(loader)
            flag.touch()
            del batches
        assert min(early) > 1
        return early, state

    return interrupt


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_epoch_gives_just_the_batches_that_had_not_come(build, interrupt, workers):
    early, state = interrupt()
    resumed = build(num_workers=workers)
    resumed.load_state_dict(state)
    assert sorted([early, *lists(resumed)]) == sorted(lists(resumed)) == lists(build())


@pytest.mark.parametrize("change", [{"batch_size": 3}, {"ranks": 2}], ids=str)
def test_another_batch_size_or_number_of_ranks_is_refused(build, interrupt, change):
    _, state = interrupt()
    resumed = build(**change)
    with pytest.raises(ValueError, match=r"in_order=False.*same batch size and number of ranks"):
        resumed.load_state_dict(state)
    assert lists(resumed) == lists(build(**change))


def test_each_rank_needs_its_own_state_or_the_list_of_all(build, interrupt):
    early, states = zip(*(interrupt(rank=rank, ranks=2) for rank in range(2)), strict=True)
    with pytest.raises(ValueError, match="from its own checkpoint"):
        build(rank=1, ranks=2).load_state_dict(states[0])
    for rank in range(2):
        for state in (states[rank], list(states)):
            resumed = build(rank=rank, ranks=2)
            resumed.load_state_dict(state)
            assert sorted([early[rank], *lists(resumed)]) == lists(build(rank=rank, ranks=2))
