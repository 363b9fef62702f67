"""Time token files and the indexing of JSON Lines: `python -m bench.tokens`.

- "windows" races TokenDataset against TurboLoader and nanoGPT's `get_batch`. All draw shuffled
  batches of 16 by 1,024 tokens with shifted labels, as int64, from 200 million cached uint16.
  The peers read one file, also when feedline reads the same tokens from many.
- "indexing" races the first use of a JsonLinesDataset, with an empty cache, against `wc -l`.
- "start" times the way to a first batch from a trillion tokens, in sparse files.

Contenders take turns.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import corpus
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import machine
from feedline import DataLoader
from feedline.datasets import JsonLinesDataset, MixedDataset, TokenDataset

TOKENS, SHARDS, BATCH, SEQ_LEN = 200_000_000, 100, 16, 1024
TARGETS = {"TurboLoader": 1, "nanoGPT": 10}
TEXT_BYTES, INDEXING_TARGET = 500_000_000, 1 / 3
TRILLION = 10**12

Batches = Iterator[tuple[Any, Any]]  # inputs, labels


def llm_c_header(tokens: int) -> bytes:
    return np.array([20240520, 1, tokens, *[0] * 253], "<i4").tobytes()


def token_files() -> Path:
    """The same random tokens in one bare file, and in llm.c shards."""

    def write(folder: Path) -> None:
        tokens = np.random.default_rng(0).integers(50_257, size=TOKENS, dtype=np.uint16)
        tokens.tofile(folder / "train.bin")
        (folder / "shards").mkdir()
        for number, shard in enumerate(np.split(tokens, SHARDS)):
            data = llm_c_header(len(shard)) + shard.tobytes()
            (folder / f"shards/{number:03}.bin").write_bytes(data)

    return corpus.cached(f"tokens-{TOKENS}", write)


def text_file(characters: int) -> Path:
    """Documents of prose whose lengths vary around this mean."""

    def write(folder: Path) -> None:
        text = " ".join(corpus.prose()[1])
        lengths = np.random.default_rng(0).exponential(characters, len(text) // characters)
        cuts = itertools.pairwise(lengths.cumsum().astype(int).clip(max=len(text)).tolist())
        lines = "".join(json.dumps({"text": text[a:b]}) + "\n" for a, b in cuts if a < b).encode()
        (folder / "text.jsonl").write_bytes(lines * (TEXT_BYTES // len(lines)))

    return corpus.cached(f"json-lines-{characters}", write) / "text.jsonl"


def ours(dataset: Any, **options: Any) -> Batches:
    with DataLoader(dataset, BATCH, shuffle=True, **options) as loader:
        while True:
            for batch in loader:
                yield batch["input_ids"], batch["labels"]


def turboloader(path: Path) -> Batches:
    from turboloader import TokenDataLoader

    loader = TokenDataLoader(path, SEQ_LEN, BATCH)
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from loader


def nanogpt(path: Path) -> Batches:
    """What its `get_batch` does on a CPU: map the file anew, and stack a tensor for each row."""
    import torch

    while True:
        tokens = np.memmap(path, np.uint16, "r")
        starts = torch.randint(len(tokens) - SEQ_LEN, (BATCH,))
        inputs, labels = (
            torch.stack(
                [torch.from_numpy(tokens[at : at + SEQ_LEN].astype(np.int64)) for at in starts + by]
            )
            for by in (0, 1)
        )
        yield inputs, labels


def cache_pages(*paths: Path) -> None:
    """Some machines evict idle pages even with memory to spare."""
    subprocess.run(["cat", *paths], stdout=subprocess.DEVNULL, check=True)


def tokens_a_second(contender: Callable[[], Batches], seconds: float) -> float:
    with closing(contender()) as batches:
        inputs, labels = map(np.asarray, next(batches))
        if (inputs.shape, inputs.dtype) != ((BATCH, SEQ_LEN), np.int64):
            raise AssertionError(f"a batch holds {inputs.shape} of {inputs.dtype}")
        if not np.array_equal(inputs[:, 1:], labels[:, :-1]):
            raise AssertionError("the labels are not the next tokens")
        for length in (seconds / 3, seconds):  # The first is for warming up.
            rows, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < length:
                rows += len(next(batches)[0])
    return rows * SEQ_LEN / elapsed


def ratio(figures: Sequence[float], others: Sequence[float], target: float) -> str:
    measured = Ratio.of(figures, others)
    return f"{measured}, {verdict(measured.value >= target)}"


def windows(rounds: int) -> str:
    whole, shards = token_files() / "train.bin", sorted(token_files().glob("shards/*"))
    open_files = partial(TokenDataset, seq_len=SEQ_LEN, dtype="uint16", shift=True)
    halves = [open_files(shards[::2]), open_files(shards[1::2])]
    contenders: dict[str, Callable[[], Batches]] = {
        "nanoGPT": partial(nanogpt, whole),
        "TurboLoader": partial(turboloader, whole),
        "feedline": partial(ours, open_files(whole)),
        "feedline, torch tensors": partial(ours, open_files(whole), framework="torch"),
        f"feedline, {SHARDS} files": partial(ours, open_files(shards)),
        f"feedline, a mixture of 2 by {SHARDS // 2} files": partial(
            ours, MixedDataset(halves, [3, 1])
        ),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        cache_pages(whole, *shards)
        for name, contender in contenders.items():
            rates[name].append(tokens_a_second(contender, 1.2))
    rows = [
        [name, rounded(statistics.median(own) / 1e6)]
        + ["" if name in TARGETS else ratio(own, rates[peer], TARGETS[peer]) for peer in TARGETS]
        for name, own in rates.items()
    ]
    times = [f"Times {peer} (target: {target})" for peer, target in TARGETS.items()]
    return table(["Token files", "Million tokens/s", *times], rows)


def indexing(rounds: int) -> str:
    rows = []
    for path in map(text_file, (4000, 100)):
        counting, scanning, reopening = [], [], []
        for _ in range(rounds):
            cache_pages(path)
            start = time.perf_counter()
            lines = int(subprocess.check_output(["wc", "-l", path]).split()[0])
            counting.append(time.perf_counter() - start)
            with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"]:
                for timings in (scanning, reopening):
                    start = time.perf_counter()
                    if len(JsonLinesDataset(path)) != lines:
                        raise AssertionError(f"wc counts other lines in {path}")
                    timings.append(time.perf_counter() - start)
        size = path.stat().st_size
        speeds = (f"{size / statistics.median(each) / 1e9:.1f}" for each in (counting, scanning))
        verdict = ratio(counting, scanning, INDEXING_TARGET)
        cached = f"{statistics.median(reopening) * 1000:.0f} ms"
        rows.append([f"{lines:,} lines of {size // lines:,} bytes", *speeds, verdict, cached])
    speeds = ["`wc -l`, GB/s", "feedline, GB/s", "Times `wc -l` (target: a third)"]
    return table(["Indexing JSON Lines", *speeds, "From the cache"], rows)


def start(rounds: int) -> str:
    rows = []
    for count in (1, 1000, 10_000):
        tokens = TRILLION // count
        header = llm_c_header(tokens) if count > 1 else b""  # Its count has only 32 bits.
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                with open(f"{folder}/{number:05}.bin", "wb") as file:
                    file.write(header)
                    file.truncate(len(header) + 2 * tokens)
            timings = []
            for _ in range(rounds):
                began = time.perf_counter()
                dataset = TokenDataset(folder, SEQ_LEN, dtype="uint16", shift=True)
                opened = time.perf_counter()
                with closing(ours(dataset)) as batches:
                    next(batches)
                    timings.append((opened - began, time.perf_counter() - began))
        medians = (f"{median * 1000:,.0f} ms" for median in np.median(timings, 0))
        rows.append([f"{count:,} llm.c shards" if header else "One bare file", *medians])
    return table(["A trillion tokens", "Making the dataset", "With the first batch"], rows)


CASES = {"windows": windows, "indexing": indexing, "start": start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for case in options.cases:
        print(CASES[case](options.rounds), end="\n\n")
    print(f"{machine()}.")


if __name__ == "__main__":
    main()
