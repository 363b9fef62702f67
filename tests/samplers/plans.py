"""Shorthand for driving a plan as the loader does."""

from feedline._sources.base import SourceOptions
from feedline._sources.indexed.source import IndexSource


def plan_for(dataset, batch_size=1, shard=None, **options):
    return IndexSource(dataset, SourceOptions(batch_size, shard=shard, **options))._plan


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
