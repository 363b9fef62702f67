"""Race PackedDataset against Hugging Face streaming and Zephon: `python -m bench.packing`.

The corpus is Python's standard library as JSON Lines, and the tokenizer a byte-level BPE of 8,000
that is trained on it. Each contender shuffles, tokenises, and packs batches of 16 by 1,024, in a
process of its own. The peers are tried both with transformers' tokenizer, as their docs show, and
with the quicker `encode_batch_fast` that feedline's contender calls. The first round tries every
setting, and the later rounds only each contender's best.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import feedline
from bench import loopback
from bench.corpus import cached
from bench.race import rounded, table
from bench.ratios import Ratio
from bench.search import cores, machine
from feedline.datasets import JsonLinesDataset, MappedDataset, PackedDataset

BATCH, SEQ_LEN, EOS = 16, 1024, 0
CORPUS_BYTES, FILES = 8_000_000, 8
SCALING_FILES, SCALING_STEPS = (4, 40), 670  # That is about one pass over the larger corpus.

Contender = Callable[[], Iterator[int]]  # yields the number of tokens in each batch, without end


def corpus(files: int = 10 * FILES) -> list[str]:
    """The first `FILES` files hold the documents, and the later ones are copies of those."""

    def write(folder: Path) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        paths = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
        sources = (path.read_text(encoding="utf-8", errors="replace") for path in paths)
        texts = [text for source in sources for text in source.split("\n\n\n") if text.strip()]
        random.Random(0).shuffle(texts)
        texts = texts[: np.searchsorted(np.cumsum([len(text) for text in texts]), CORPUS_BYTES)]
        for number in range(FILES):
            lines = (json.dumps({"text": text}) + "\n" for text in texts[number::FILES])
            (folder / f"{number:03}.jsonl").write_text("".join(lines))
        for number in range(FILES, 10 * FILES):
            shutil.copy(folder / f"{number % FILES:03}.jsonl", folder / f"{number:03}.jsonl")

    return sorted(map(str, cached("library-text", write).glob("*.jsonl")))[:files]


def tokenizer_file() -> str:
    def write(folder: Path) -> None:
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(_texts(), 8000, show_progress=False, special_tokens=["<eos>"])
        tokenizer.save(str(folder / "tokenizer.json"))

    return str(cached("library-tokenizer", write) / "tokenizer.json")


def _texts() -> list[str]:
    lines = (line for path in corpus(FILES) for line in Path(path).read_text().splitlines())
    return [json.loads(line)["text"] for line in lines]


class FastTokenizer:
    """Is called as transformers' tokenizer is, but doesn't work out offsets."""

    eos_token_id, bos_token_id, pad_token_id = EOS, None, EOS

    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer_file())

    def __call__(self, texts: list[str], **_: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [each.ids for each in self._tokenizer.encode_batch_fast(texts)]}


def transformers_tokenizer() -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=tokenizer_file(), eos_token="<eos>")


def tokenizer_alone(threads: bool) -> Iterator[int]:
    """On texts that are in memory, with its own threads or with a process for each core."""
    texts = _texts()
    blocks = [texts[start : start + 256] for start in range(0, len(texts), 256)]
    if threads:
        yield from map(partial(_count_tokens, FastTokenizer()), itertools.cycle(blocks))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    counts = multiprocessing.SimpleQueue()

    def work(tokenizer: FastTokenizer) -> None:
        for block in itertools.cycle(blocks):
            counts.put(_count_tokens(tokenizer, block))

    for _ in range(cores()):
        multiprocessing.Process(target=work, args=[FastTokenizer()], daemon=True).start()
    yield from iter(counts.get, None)


def _count_tokens(tokenizer: FastTokenizer, texts: list[str]) -> int:
    return sum(len(ids) + 1 for ids in tokenizer(texts)["input_ids"])


def packed_dataset(files: int = 10 * FILES) -> PackedDataset:
    tokenizer = FastTokenizer()

    def tokenise(lines: list[dict[str, str]]) -> list[list[int]]:
        return tokenizer([line["text"] for line in lines])["input_ids"]

    documents = MappedDataset(JsonLinesDataset(corpus(files)), tokenise, batched=True)
    return PackedDataset(documents, SEQ_LEN, eos=EOS)


def packed_loader(files: int = 10 * FILES, **options: Any) -> feedline.DataLoader:
    return feedline.DataLoader(packed_dataset(files), BATCH, shuffle=True, **options)


def ours() -> Iterator[int]:
    with packed_loader() as loader:
        yield from (batch["input_ids"].size for _ in itertools.count() for batch in loader)


def hugging_face(make_tokenizer: Callable[[], Any], workers: int) -> Iterator[int]:
    """It gives only `input_ids`, and drops what is left of each call's last row."""
    import datasets
    import torch

    tokenizer = make_tokenizer()

    def pack(lines: dict[str, list[str]]) -> dict[str, Any]:
        documents = tokenizer(lines["text"], return_attention_mask=False)["input_ids"]
        ids = np.concatenate([part for ids in documents for part in (ids, [EOS])])
        return {"input_ids": list(ids[: len(ids) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN))}

    stream = datasets.load_dataset("json", data_files=corpus(), split="train", streaming=True)
    stream = stream.shuffle(seed=0).map(pack, batched=True, batch_size=256, remove_columns="text")
    loader = torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)
    return (batch["input_ids"].numel() for _ in itertools.count() for batch in loader)


def zephon(make_tokenizer: Callable[[], Any], runner: str, workers: int) -> Iterator[int]:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    if not ((folder := Path(corpus()[0]).parent) / "index.json").exists():
        command = [sys.executable, "-m", "zephon.build_index", "jsonl", folder]
        subprocess.run(command, check=True, capture_output=True)
    dataset = Dataset.from_path("train", str(folder))
    pipeline = (
        Pipeline(StaticMixtureWorkSource([dataset], {"train": 1.0}, shuffle_within_shard=True))
        .tokenize(
            make_tokenizer(),
            field="text",
            add_attention_mask=False,
            special_tokens="eos",
            parallelism=workers,
        )
        .pack_flat(SEQ_LEN, algorithm="wrap")
        .batch(BATCH)
        .options(runner=runner)
    )
    return (batch.to_training(dtype=np.int64)["input_ids"].size for batch in pipeline)


def line_up() -> dict[tuple[str, str], Contender]:
    """By name and setting."""
    contenders: dict[tuple[str, str], Contender] = {
        ("feedline", "auto"): ours,
        ("The tokenizer alone", "its own threads"): partial(tokenizer_alone, True),
        ("The tokenizer alone", f"{cores()} processes"): partial(tokenizer_alone, False),
    }
    calls = {"encode_batch_fast": FastTokenizer, "transformers' tokenizer": transformers_tokenizer}
    for call, make in calls.items():
        for workers in (0, cores()):
            key = f"Hugging Face with {call}", f"{workers} workers"
            contenders[key] = partial(hugging_face, make, workers)
        for runner, workers in (("threads", 1), ("threads", cores()), ("process", cores())):
            key = f"Zephon with {call}", f"{runner} runner, parallelism {workers}"
            contenders[key] = partial(zephon, make, runner, workers)
    return contenders


def rate(contender: Contender, seconds: float) -> float:
    """Tokens a second, after the first batch and a third as long again to warm up."""
    batches = contender()
    next(batches)
    for duration in (seconds / 3, seconds):
        tokens, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            tokens += next(batches)
    return tokens / elapsed


def fixed_run(files: int) -> tuple[int, float, int]:
    """A run's tokens and seconds, and the most memory that its processes held together.

    The runs are equally long, since caches and buffers take a while to reach their full size.
    """
    start, me = time.perf_counter(), psutil.Process()
    tokens = memory = 0
    with packed_loader(files, steps_per_epoch=SCALING_STEPS) as loader:
        for step, batch in enumerate(loader):
            tokens += batch["input_ids"].size
            if step % 32 == 0:
                family = [me, *me.children(recursive=True)]
                memory = max(memory, sum(each.memory_full_info().pss for each in family))
    return tokens, time.perf_counter() - start, memory


def in_new_process(function: Callable[..., Any], *arguments: Any, start: str = "fork") -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start), _fork_workers) as executor:
        return executor.submit(function, *arguments).result()


def _fork_workers() -> None:
    """A spawned interpreter would spawn its own workers too, which a script on Linux doesn't."""
    multiprocessing.set_start_method("fork", force=True)


def race(rounds: int, seconds: float, only: str) -> str:
    # Importing these in each trial would take longer than the trial.
    import datasets  # noqa: F401
    import torch  # noqa: F401
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    contenders = {key: each for key, each in line_up().items() if only in key[0] or each is ours}
    rates: dict[tuple[str, str], list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        for key, figures in rates.items():
            figures.append(in_new_process(rate, contenders[key], seconds))
            print(*key, rounded(figures[-1]), sep=", ", file=sys.stderr)
        best: dict[str, tuple[float, str]] = {}
        for (name, setting), figures in rates.items():
            best[name] = max(best.get(name, (0, "")), (statistics.median(figures), setting))
        rates = {(name, setting): rates[name, setting] for name, (_, setting) in best.items()}
    rows = []
    for name, (figure, setting) in best.items():
        ratio = Ratio.of(rates["feedline", "auto"], rates[name, setting])
        judged = (
            ["", ""] if name == "feedline" else ratio.at_least(0.85 if "alone" in name else 1.5)
        )
        rows.append([name, setting, rounded(figure), *judged])
    return table(["Loader", "Best setting", "Tokens/s", "feedline's ratio", "Target"], rows)


def padding() -> str:
    """With `split=False`, over 20,000 documents of log-normal lengths."""
    rows = []
    cases = [
        (100, 1.0, 8192),
        (500, 1.0, 4096),
        (500, 1.5, 4096),
        (500, 1.0, 1024),
        (500, 0.5, 2048),
        (500, 0.5, 1024),  # Few documents are short enough to fill a gap.
    ]
    for median, sigma, seq_len in cases:
        lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 20_000).astype(int) + 1
        documents = MappedDataset(lengths, partial(np.ones, dtype=np.uint16))
        loader = feedline.DataLoader(PackedDataset(documents, seq_len, split=False), BATCH, True)
        real, total = np.sum([(b["input_ids"].sum(), b["input_ids"].size) for b in loader], axis=0)
        if real != lengths.sum():
            sys.exit(f"{lengths.sum()} tokens went in, and {real} came out")
        verdict = "met" if real / total > 0.99 else "missed"
        rows.append([*map(str, (median, sigma, seq_len)), f"{1 - real / total:.2%}", verdict])
    return table(["Median length", "Sigma", "seq_len", "Padding", "Under 1%"], rows)


def scaling() -> str:
    rows = []
    for files in SCALING_FILES:
        tokens, seconds, memory = in_new_process(fixed_run, files, start="spawn")
        size = f"{sum(map(os.path.getsize, corpus(files))) / 1e6:.0f} MB"
        rows.append([size, f"{tokens:,}", f"{seconds / tokens * 1e9:.0f}", f"{memory / 1e6:.0f}"])
    return table(["Corpus", "Tokens", "Nanoseconds a token", "Peak memory, MB"], rows)


def main() -> None:
    parts = ["race", "padding", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-p", "--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.5, help="the length of each trial")
    parser.add_argument("--only", default="", help="race only those with this in their name")
    options = parser.parse_args()
    loopback.enter("bench.packing")
    in_new_process(tokenizer_file)  # Training it here would switch its threads off after a fork.
    timed_race = partial(race, options.rounds, options.seconds, options.only)
    for part in options.parts:
        print({"race": timed_race, "padding": padding, "scaling": scaling}[part](), end="\n\n")
    print(machine())


if __name__ == "__main__":
    main()
