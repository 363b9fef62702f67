"""What the samplers cost: `python -m bench.samplers`. Needs about 4 GB of memory."""

import statistics
import time
import tracemalloc

import numpy as np

import feedline
from feedline.samplers import BucketBatchSampler, WeightedRandomSampler


def padding():
    for count in (10_000, 100_000):
        lengths = np.random.default_rng(0).lognormal(5, 0.8, count).astype(int).clip(1, 2048)
        plans = {
            "no buckets, 32 rows": np.array_split(np.arange(count), count // 32),
            "batch_size=32": BucketBatchSampler(lengths, 32, seed=0),
            "max_tokens=8192": BucketBatchSampler(lengths, max_tokens=8192, seed=0),
        }
        for name, batches in plans.items():
            padded = sum(len(batch) * lengths[batch].max() for batch in batches)
            print(f"{count} texts, {name}: {1 - lengths.sum() / padded:.1%} padding")


def weighted(count=10**8, draws=10**6):
    import torch

    weights = np.random.default_rng(0).random(count, np.float32)
    for replacement in (True, False):
        tracemalloc.start()
        started = time.perf_counter()
        sampler = WeightedRandomSampler(weights, draws, replacement, seed=0)
        built = time.perf_counter()
        next(iter(sampler))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        drawing = time.perf_counter()
        assert len(list(sampler)) == draws
        print(
            f"{count} weights, {replacement=}: built in {built - started:.1f} s, {draws} draws in "
            f"{time.perf_counter() - drawing:.1f} s, peak {peak / 1e9:.1f} GB"
        )
        del sampler
    try:
        next(iter(torch.utils.data.WeightedRandomSampler(weights, draws)))
    except RuntimeError as error:
        print(f"torch: {error}")


def resume(position=10**9):
    def loader(**options):
        return feedline.DataLoader(range(2 * position), 100, True, seed=0, num_workers=0, **options)

    # One step of a very wide job stands in for ten million steps of a narrow one.
    wide = loader(shard=(0, position // 100))
    batches = iter(wide)
    next(batches)
    state, times = wide.state_dict(), []
    for _ in range(9):
        started = time.perf_counter()
        resumed = loader()
        resumed.load_state_dict(state)
        first = next(iter(resumed))
        times.append(time.perf_counter() - started)
    assert first.tolist() == next(batches).tolist()
    print(f"first batch after position {position}: {statistics.median(times) * 1e3:.1f} ms")


if __name__ == "__main__":
    padding()
    resume()
    weighted()
