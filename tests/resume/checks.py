"""Checks of exact resume, for any dataset, sampler and trainer.

`build(**options)` makes a new loader around a new dataset, as a restarted job would.
"""

import json
import warnings
from itertools import islice

from feedline._batches.tree import map_leaves

EPOCHS = 3
ENDLESS = 6  # an epoch that is still going after this many batches is left by `break`
WORKERS = [{"num_workers": 1, "persistent_workers": True}, {"num_workers": 2}]


def plain(batch):
    return map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, batch)


def numbers(batch):
    """The samples' numbers, in a batch of a range, of a table or of tar shards."""
    batch = plain(batch)
    return batch.get("id") or batch["cls"] if isinstance(batch, dict) else batch


def saved(loader):
    state = loader.state_dict()
    again = json.loads(json.dumps(state, allow_nan=False))
    assert again == state
    return again


def play(loader, epoch=0, step=0, limit=None, checkpoints=None):
    """(epoch, batch, padding) until the last epoch's end. Notes every position on the way."""
    delivered = []

    def note(epoch, step):
        if checkpoints is not None:
            checkpoints.append((saved(loader), epoch, step, len(delivered)))

    note(epoch, step)
    while epoch < EPOCHS:
        for batch in islice(loader, limit and limit - step):
            delivered.append((epoch, plain(batch), loader.padding))
            step += 1
            note(epoch, step)
        epoch, step = epoch + 1, 0
        if limit is None:
            note(epoch, step)
    return delivered


def check_resume(build, *, replayed=False, endless=False):
    """From every position, and again after that, a new loader gives exactly what was left."""
    limit, checkpoints = ENDLESS if endless else None, []
    with build(num_workers=0) as loader:
        whole, seed = play(loader, limit=limit, checkpoints=checkpoints), loader.seed
    assert {epoch for epoch, _, _ in whole} == set(range(EPOCHS))

    def resume(state, epoch, step, expected, **workers):
        later = []
        with build(**workers) as loader:
            loader.load_state_dict(state)
            assert loader.seed == seed
            rest = play(loader, epoch, step, limit, later)
        assert rest == expected, f"from epoch {epoch}, step {step}, {workers}: {rest} != {expected}"
        return later

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for state, epoch, step, done in checkpoints:
            if step != limit and epoch < EPOCHS - 1:
                later = resume(state, epoch, step, whole[done:], num_workers=0)
                for *place, more in later[: 2 if epoch else 1]:
                    if place[2] != limit:
                        resume(*place, whole[done + more :], num_workers=0)
        # Workers run ahead of the loop, and what they have fetched must not count as delivered.
        *place, done = checkpoints[2]
        for workers in WORKERS:
            later = resume(*place, whole[done:], **workers)
            *place, more = next(point for point in later[1:] if point[2] != limit)
            done += more
        resume(*place, whole[done:], num_workers=0)
    assert any("replay" in str(warning.message) for warning in caught) == replayed


def check_every_step(train, build, folder):
    """Stop a run at each checkpoint of its first two epochs, and resume it in a new loader.

    `train` is one of the loops in `trainers.py`.
    """
    whole, checkpoints = train(build, folder, None)
    stops = [(done, each) for done, each in checkpoints if done * EPOCHS <= len(whole) * 2]
    assert len({done for done, _ in stops}) >= len(whole) * 2 // EPOCHS > 2
    for done, checkpoint in stops:
        assert train(build, folder, checkpoint)[0] == whole[done:], f"{checkpoint!s:.300}"


def rows(loaders, steps=None):
    """The ranks' samples step by step, without padding. Batches must be flat or lists."""
    iterators = [islice(loader, steps) for loader in loaders]
    return [
        row
        for batches in zip(*iterators, strict=True)
        for loader, batch in zip(loaders, batches, strict=True)
        for row in plain(batch)[: len(batch) - loader.padding]
    ]


def check_resume_on_other_worlds(build):
    """Rank 0's checkpoint gives any number of ranks each remaining sample exactly once."""

    def job(world):
        return [build(shard=(rank, world), num_workers=0) for rank in range(world)]

    whole = rows(job(2))
    for steps in range(1, len(job(2)[0]) + 1):
        first = job(2)
        iterators = [iter(loader) for loader in first]
        before = [
            row
            for _ in range(steps)
            for loader, batch in zip(first, map(next, iterators), strict=True)
            for row in plain(batch)[: len(batch) - loader.padding]
        ]
        assert saved(first[0]) == saved(first[1])
        for world in (1, 3):
            resumed = job(world)
            for loader in resumed:
                loader.load_state_dict(saved(first[0]))
            assert before + rows(resumed) == whole
