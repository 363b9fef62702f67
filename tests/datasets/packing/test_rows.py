"""What the rows hold, for each kind of documents and of worker."""

import json
import os
import random
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
from feedline.datasets import (
    JsonLinesDataset,
    MappedDataset,
    MixedDataset,
    PackedDataset,
    ParquetDataset,
    TableDataset,
)
from feedline.datasets._packing import packer
from tests.datasets.packing.corpus import (
    EOS,
    PAD,
    counts,
    documents,
    epochs,
    flat,
    loader,
    pieces,
    same,
    tokens,
)
from tests.support import Calls, Stream, first_time, output_of

DOCS = documents(150)
both_ways = pytest.mark.parametrize("split", [True, False], ids=["split", "whole"])


def test_a_batch_has_ids_positions_and_labels_as_transformers_takes_them():
    docs = [[5, 6], {"input_ids": np.array([7, 8, 9], "u2"), "labels": [-100, -100, 9]}, (4,)]
    (batch,) = loader(PackedDataset(docs, 4, eos=1, pad=3), 8)
    assert {name: (array.dtype, array.tolist()) for name, array in batch.items()} == {
        "input_ids": (np.int64, [[5, 6, 1, 7], [8, 9, 1, 4], [1, 3, 3, 3]]),
        "position_ids": (np.int64, [[0, 1, 2, 0], [0, 1, 2, 0], [0, 0, 1, 2]]),
        "labels": (np.int64, [[-100, 6, 1, -100], [-100, 9, 1, -100], [-100] * 4]),
    }


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), max_size=40), st.integers(1, 12), st.booleans(), st.booleans())
def test_every_token_comes_once_and_only_what_must_be_is_cut(lengths, seq_len, split, has_eos):
    numbers = iter(range(2, 10_000))
    docs = [[next(numbers) for _ in range(length)] for length in lengths]
    packed = PackedDataset(docs, seq_len, split=split, eos=EOS if has_eos else None)
    rows, ended = list(packed), [doc + [EOS] * has_eos for doc in docs]
    assert same(loader(packed, None), rows)
    if split:
        ids = flat(row["input_ids"].tolist() for row in rows)
        assert ids == flat(ended) + [PAD] * (-len(flat(ended)) % seq_len)
        assert {doc[0] for doc in docs if doc} <= {piece[0] for piece in pieces(rows)}
    else:
        cut = [doc[at : at + seq_len] for doc in ended for at in range(0, len(doc), seq_len)]
        assert sorted(pieces(rows)) == sorted(cut)
    for row in rows:
        is_ignored = (row["position_ids"] == 0) | (row["input_ids"] == PAD)
        assert (row["labels"] == np.where(is_ignored, -100, row["input_ids"])).all()


@pytest.mark.parametrize(("median", "seq_len"), [(20, 2048), (150, 512)])
def test_whole_documents_of_log_normal_lengths_need_under_one_percent_of_padding(median, seq_len):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, 5000).astype(int) + 1
    docs = [np.full(length, 7) for length in lengths]
    ids = np.concatenate(
        [b["input_ids"] for b in loader(PackedDataset(docs, seq_len, split=False))]
    )
    assert (ids == 7).sum() == lengths.sum()
    assert (ids == PAD).mean() < 0.01


@pytest.mark.parametrize(
    ("seq_len", "length", "window"),
    [(64, 2, 1024), (4, 8, 512), (4096, 1000, 66)],
    ids=["documents", "rows", "tokens"],
)
def test_a_window_of_whole_documents_ends_at_its_first_limit(seq_len, length, window, monkeypatch):
    monkeypatch.setattr(packer, "_WINDOW_TOKENS", 1 << 16)
    read = []
    docs = Calls(2000, lambda index: read.append(index) or [7] * length)
    next(iter(PackedDataset(docs, seq_len, split=False)))
    assert len(read) == window


def with_dropout(document):
    return [token for token in document if random.random() < 0.9 and feedline.rng().random() < 0.9]


def test_rows_are_the_same_on_any_workers(workers):
    is_threaded = workers.get("worker_mode") == "thread"  # Threads can't seed `random`.
    docs = MappedDataset(documents(2500, longest=9), list if is_threaded else with_dropout)
    packed = PackedDataset(docs, 64, split=False)
    expected = epochs(loader(packed, 16, shuffle=True), 2)
    assert same(epochs(loader(packed, 16, shuffle=True, **workers), 2), expected)
    assert not same(expected[:3], expected[len(expected) // 2 :][:3])


def parquet(folder, **options):
    table = pa.table({"input_ids": DOCS, "number": range(len(DOCS))})
    pq.write_table(table, folder / "documents.parquet", row_group_size=16)
    return ParquetDataset(folder / "documents.parquet", **options)


def json_lines(folder):
    (folder / "documents.jsonl").write_text("\n".join(json.dumps({"ids": doc}) for doc in DOCS))
    return MappedDataset(JsonLinesDataset(folder), ids_of_lines, batched=True)


def ids_of_lines(lines):
    return [line["ids"] for line in lines]


KINDS = {
    "json lines": json_lines,
    "parquet": parquet,
    "parquet by row": lambda folder: parquet(folder, batch_format="row"),
    "mapped table": lambda _: MappedDataset(
        TableDataset(pa.table({"ids": DOCS})), ids_of_lines, batched=True
    ),
    "stream": lambda _: Stream(len(DOCS), DOCS.__getitem__),
    "mapped stream": lambda _: MappedDataset(Stream(len(DOCS)), DOCS.__getitem__),
    "mixture": lambda _: MixedDataset([DOCS[:100], DOCS[100:]], [2, 1]),
}


@both_ways
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_documents_gives_all_its_tokens(kind, split, tmp_path):
    packed = PackedDataset(KINDS[kind](tmp_path), 48, split=split, eos=EOS)
    options = {"shuffle": True, "lanes": 3 if "stream" in kind else None}
    batches = epochs(loader(packed, 4, **options))
    assert sorted(tokens(batches)) == flat(DOCS) != tokens(batches)
    assert same(epochs(loader(packed, 4, num_workers="auto" if split else 2, **options)), batches)


def test_a_plain_loop_over_a_table_or_an_iterator_gives_the_loaders_rows(tmp_path):
    expected = list(PackedDataset(DOCS, 32))
    assert same(PackedDataset(parquet(tmp_path), 32), expected)
    assert same(PackedDataset(iter(DOCS), 32), expected)
    assert same(loader(PackedDataset(iter(DOCS), 32), None, num_workers="auto"), expected)


def test_tables_in_a_mixture_are_packed_by_row_and_an_error_says_so(tmp_path):
    def packed(**options):
        return loader(PackedDataset(MixedDataset([parquet(tmp_path, **options)], [1]), 32))

    assert tokens(packed(batch_format="row")) == flat(DOCS)
    with pytest.raises(TypeError, match='batch_format="row"'):
        list(packed())


def test_drop_last_leaves_out_only_a_short_batch():
    packed = PackedDataset([range(2, 22)], 4)
    assert [len(batch["labels"]) for batch in loader(packed)] == [2, 2, 1]
    assert [len(batch["labels"]) for batch in loader(packed, drop_last=True)] == [2, 2]


def masked(rows):
    return np.stack([row["input_ids"] * (np.random.rand(8) < 0.5) for row in rows])


def test_a_collate_fn_gets_rows_and_is_seeded_for_each_batch():
    packed, before = PackedDataset([[7] * 64], 8), np.random.get_state()[1].copy()
    batches = epochs(loader(packed, collate_fn=masked))
    assert same(epochs(loader(packed, collate_fn=masked, num_workers=1)), batches)
    assert len({batch.tobytes() for batch in batches}) == 4
    assert (np.random.get_state()[1] == before).all()


def test_mapping_the_rows_keeps_the_shuffle_and_the_ranks():
    packed, options = PackedDataset(DOCS, 16), {"shuffle": True, "shard": (1, 2)}
    mapped = MappedDataset(packed, lambda row: row["input_ids"][1:])
    expected = [batch["input_ids"][:, 1:] for batch in loader(packed, steps_per_epoch=5, **options)]
    assert same(loader(mapped, steps_per_epoch=5, **options), expected)


def test_a_mixture_of_packed_datasets_mixes_their_rows():
    parts = [PackedDataset([[token] * 100], 10) for token in (5, 6)]
    found = counts(loader(MixedDataset(parts, [3, 1], length=8)))
    assert found == {5: 60, 6: 20}


@pytest.mark.posix
@pytest.mark.parametrize("make", [Calls, Stream])
def test_a_killed_worker_changes_no_row(make, tmp_path):
    def read(index):
        if index == 100 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return DOCS[index]

    with pytest.warns(RuntimeWarning, match="sample 100"):
        batches = epochs(loader(PackedDataset(make(len(DOCS), read), 32), num_workers=2))
    assert same(batches, loader(PackedDataset(DOCS, 32)))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("some text", "is text"),
        ({"text": "some"}, r"no input_ids, only \['text'\]"),
        ([1.5], "integers, not float64"),
        ({"input_ids": [[1, 2]]}, r"input_ids must be .* shape \(1, 2\)"),
        ([[1, 2], [3]], "has to be one document"),
        (None, "not None"),
        ([1 << 31], "2147483648, which doesn't fit"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "without padding"),
    ],
)
def test_a_bad_document_is_named_after_the_batches_before_it(document, message):
    batches = iter(loader(PackedDataset([[2] * 8, [3] * 8, document, [4] * 8], 8), 1))
    assert tokens([next(batches), next(batches)]) == [2] * 8 + [3] * 8
    with pytest.raises((TypeError, ValueError), match=f"{message}.*sample 2"):
        next(batches)


@pytest.mark.parametrize("make", [Calls, Stream])
def test_skipped_documents_are_counted_against_documents_and_not_rows(make):
    skipping = loader(
        PackedDataset(make(150, lambda i: DOCS[i] if i % 10 else "bad"), 512), on_error="skip"
    )
    assert tokens(skipping) == flat(doc for i, doc in enumerate(DOCS) if i % 10)
    assert "15" in str(skipping.report())
    with pytest.raises(RuntimeError, match="Gave up after skipping"):
        list(loader(PackedDataset(make(150, str), 8), on_error="skip"))


@pytest.mark.parametrize("docs", [[[], []], Stream(0)], ids=["indexed", "stream"])
def test_documents_without_tokens_give_no_rows_and_cannot_fill_steps(docs):
    assert list(loader(PackedDataset(docs, 8))) == list(loader(PackedDataset([], 8))) == []
    with pytest.raises(ValueError, match="give no more tokens"):
        list(loader(PackedDataset(docs, 8), steps_per_epoch=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PackedDataset("corpus/", 8), "documents must be a dataset"),
        (lambda: PackedDataset(PackedDataset(DOCS, 8), 8), "packed already"),
        (lambda: PackedDataset(DOCS, 0), "seq_len must be at least 1"),
        (lambda: PackedDataset(DOCS, 10**12), "seq_len must be at most"),
        (lambda: PackedDataset(DOCS, 8, eos="</s>"), "eos must be an integer"),
        (lambda: PackedDataset(DOCS, 8, pad=None), "pad must be an integer"),
        (lambda: PackedDataset(DOCS, 8)[0], "not by index"),
        (lambda: len(loader(PackedDataset(DOCS, 8))), "steps_per_epoch"),
        (lambda: loader(PackedDataset(DOCS, 8), shard=(0, 2)), "needs steps_per_epoch"),
        (lambda: loader(PackedDataset(DOCS, 8), lanes=2), "lanes needs"),
        (lambda: loader(PackedDataset(DOCS, 8), sampler=[0]), "sampler needs"),
        (lambda: loader(PackedDataset([[2]], 8), shard=(0, 2), steps_per_epoch=1), "1 documents"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.linux
def test_workers_tokenise_on_one_thread_each_though_the_trainer_has_used_the_tokenizer():
    printed = output_of("""
        import os
        from tokenizers import Tokenizer, models, pre_tokenizers
        import feedline
        from feedline.datasets import MappedDataset, PackedDataset

        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        tokenizer = Tokenizer(models.WordLevel({"a": 5}, "a"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.encode_batch(["a a"] * 100)

        def tokenise(texts):
            encoded = tokenizer.encode_batch(texts)
            threads = len(os.listdir("/proc/self/task"))
            return [[threads] * len(each.ids) for each in encoded]

        packed = PackedDataset(MappedDataset(["a a"] * 4096, tokenise, batched=True), 64)
        loader = feedline.DataLoader(packed, 8)
        print({threads for batch in loader for threads in batch["input_ids"].ravel().tolist()})
    """)
    assert printed.strip() == "{1}"
