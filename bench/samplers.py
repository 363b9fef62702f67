"""What the samplers cost: `python -m bench.samplers`. Needs about 4 GB of memory."""

import statistics
import time
import tracemalloc

import numpy as np

import feedline
from bench.race import table
from bench.search import machine
from feedline.samplers import BucketBatchSampler, WeightedRandomSampler

PLANS = {
    "32 rows, without buckets": lambda lengths: np.array_split(
        np.arange(len(lengths)), len(lengths) // 32
    ),
    "`BucketBatchSampler(batch_size=32)`": lambda lengths: BucketBatchSampler(lengths, 32, seed=0),
    "`BucketBatchSampler(max_tokens=8192)`": lambda lengths: BucketBatchSampler(
        lengths, max_tokens=8192, seed=0
    ),
}


def padding(plan, count):
    lengths = np.random.default_rng(0).lognormal(5, 0.8, count).astype(int).clip(1, 2048)
    padded = sum(len(batch) * lengths[batch].max() for batch in plan(lengths))
    return f"{1 - lengths.sum() / padded:.1%}"


def weighted(replacement, count=10**8, draws=10**6):
    weights = np.random.default_rng(0).random(count, np.float32)
    tracemalloc.start()
    started = time.perf_counter()
    sampler = WeightedRandomSampler(weights, draws, replacement, seed=0)
    built = time.perf_counter()
    next(iter(sampler))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    drawing = time.perf_counter()
    assert len(list(sampler)) == draws
    seconds = built - started, time.perf_counter() - drawing
    return [str(replacement), *(f"{each:.1f} s" for each in seconds), f"{peak / 1e9:.1f} GB"]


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
    return statistics.median(times)


def main():
    rows = ([name, padding(plan, 10_000), padding(plan, 100_000)] for name, plan in PLANS.items())
    print(table(["Padding", "10,000 texts", "100,000 texts"], rows), end="\n\n")
    header = ["Weighted, with replacement", "Construction", "A million draws", "Peak extra memory"]
    print(table(header, map(weighted, (True, False))), end="\n\n")
    print(
        f"Constructed and resumed at position one billion, an inline loader yields its first "
        f"batch in {resume() * 1e3:.1f} ms (median of nine). {machine()}."
    )


if __name__ == "__main__":
    main()
