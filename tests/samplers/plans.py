"""Shorthand for driving a plan as the loader does."""

from feedline._system.ranks import Shard
from feedline.samplers._plan import make_plan


def plan_for(dataset, batch_size=1, shard=None, **options):
    defaults = dict.fromkeys(["sampler", "batch_sampler", "steps_per_epoch"])
    options = {**defaults, "shuffle": False, "drop_last": False, **options}
    return make_plan(dataset, batch_size=batch_size, shard=shard and Shard(*shard), **options)


def take(order, count):
    return [keys.tolist() if hasattr(keys, "tolist") else keys for keys in order.take(count)]


def drain(order, at_a_time=3):
    batches = []
    while more := take(order, at_a_time):
        batches += more
    return batches


def flat(batches):
    return [key for batch in batches for key in batch]


def real_rows(orders):
    """The ranks' batches side by side, step after step, without their padding."""
    return [
        key
        for step, batches in enumerate(zip(*map(drain, orders), strict=True))
        for order, batch in zip(orders, batches, strict=True)
        for key in batch[: len(batch) - order.padding(step)]
    ]
