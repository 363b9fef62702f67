"""Checkpoints, epochs that go on from each other, and ranks."""

import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import (
    JsonLinesDataset,
    MappedDataset,
    MixedDataset,
    PackedDataset,
    TableDataset,
)
from feedline.datasets._packing import packer
from tests.datasets.packing.corpus import (
    EOS,
    counts,
    documents,
    epochs,
    flat,
    loader,
    pieces,
    same,
    saved,
    tokens,
)
from tests.support import Calls, StatefulStream, Stream

DOCS = documents(90)
both_ways = pytest.mark.parametrize("split", [True, False], ids=["split", "whole"])
pytestmark = pytest.mark.filterwarnings("ignore:The stream .* is replayed")


@pytest.fixture
def small_windows(monkeypatch):
    """Gives a small dataset many windows, of several blocks with several documents in each."""
    for name, value in {"_LARGEST_BLOCK": 4, "_FEWEST_BLOCKS": 8, "_WINDOW_DOCUMENTS": 12}.items():
        monkeypatch.setattr(packer, name, value)
    monkeypatch.setattr(packer, "_WINDOW_TOKENS", 170)  # About half of the windows end by this.


class ReshuffledStream:
    """Each call of `set_epoch` builds on the one before."""

    def __init__(self):
        self.order = list(DOCS)

    def set_epoch(self, epoch):
        np.random.default_rng(epoch).shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


class Reshuffled(ReshuffledStream):
    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return self.order[index]


KINDS = {
    "indexed": (lambda: DOCS, {"shuffle": True}),
    "mixture": (lambda: MixedDataset([DOCS[:60], DOCS[60:]], [1, 1], length=70), {"shuffle": True}),
    "table": (lambda: TableDataset(pa.table({"input_ids": DOCS})), {"shuffle": True}),
    "stream": (lambda: Stream(90, DOCS.__getitem__), {"shuffle": True, "shuffle_buffer": 9}),
    "stateful stream": (lambda: StatefulStream(90, DOCS.__getitem__), {"lanes": 2}),
}


@both_ways
@pytest.mark.parametrize("steps", [None, 7])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("small_windows")
def test_a_checkpoint_from_any_step_goes_on_as_the_run_did(kind, steps, split):
    def make():
        docs, options = KINDS[kind]
        packed = PackedDataset(docs(), 64, split=split, eos=EOS)
        return loader(packed, 4, steps_per_epoch=steps, **options)

    whole, batches, states = make(), [], []
    for _ in range(2):
        states.append((len(batches), saved(whole)))
        for batch in whole:
            batches.append(batch)
            states.append((len(batches), saved(whole)))
    for done, state in states:
        (resumed := make()).load_state_dict(state)
        assert same(epochs(resumed, 2 - resumed.epoch), batches[done:]), done


@both_ways
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("small_windows")
def test_epochs_of_a_few_steps_give_the_rows_of_one_long_epoch(kind, split):
    docs, options = KINDS[kind]
    short, long = (
        loader(PackedDataset(docs(), 64, split=split), 3, steps_per_epoch=steps, **options)
        for steps in (5, 25)
    )
    assert len(short) == 5
    assert same(epochs(short, 5), long)


@pytest.mark.parametrize(
    "make",
    [KINDS["mixture"][0], Reshuffled, ReshuffledStream],
    ids=["mixture", "indexed", "stream"],
)
@pytest.mark.parametrize("mode", ["thread", "process"])
def test_documents_are_told_of_each_pass_however_far_the_workers_read_ahead(make, mode):
    plain, expected = make(), []
    for number in range(3):
        plain.set_epoch(number)
        expected += flat(plain)
    options = {"num_workers": 2, "worker_mode": mode, "persistent_workers": True}
    found = tokens(epochs(loader(PackedDataset(make(), 64), 4, steps_per_epoch=3, **options), 5))
    assert found == expected[: 5 * 3 * 4 * 64]


def test_the_epoch_after_a_break_loses_no_row():
    packed = PackedDataset(DOCS, 16)
    broken = loader(packed, steps_per_epoch=9)
    found = [*itertools.islice(broken, 2), *broken]
    assert same(found, loader(packed, steps_per_epoch=11))


def test_set_epoch_finds_an_epoch_in_a_new_loader_and_repeats_one_in_an_old():
    old, new = (loader(PackedDataset(DOCS, 16), shuffle=True, steps_per_epoch=4) for _ in range(2))
    third = epochs(old, 3)[8:]
    old.set_epoch(2)
    assert same(old, third)
    new.set_epoch(2)
    with pytest.warns(UserWarning, match="tokenise 16 rows again"):
        assert same(new, third)


@pytest.mark.parametrize(("split", "most"), [(True, 64), (False, 1024 + 64)])
@pytest.mark.parametrize("make", [Calls, Stream])
def test_resuming_tokenises_only_one_window_again(make, split, most):
    def tokenise(index):
        seen.append(index)
        return [index + 2] * 5

    seen, packed = [], PackedDataset(MappedDataset(make(4000), tokenise), 64, split=split)
    first, second = loader(packed, 8), loader(packed, 8)
    delivered = {token - 2 for token in tokens(itertools.islice(first, 33))}
    second.load_state_dict(saved(first))
    seen.clear()
    assert len(tokens(second)) > 3000
    assert len(delivered) > 2500
    assert len(delivered.intersection(seen)) <= most


def job(packed, world, states=None, batch_size=2, steps=3, **options):
    """The batches that all ranks get in one pass, and the states that they then save."""
    batches, after = [], []
    for rank in range(world):
        own = loader(
            packed, batch_size, shuffle=True, shard=(rank, world), steps_per_epoch=steps, **options
        )
        if states:
            own.load_state_dict(states)
        batches += (got := list(own))
        assert len(got) == steps
        after.append(saved(own))
    return batches, after


class Laps:
    """Has different tokens in each pass, so that those of a second pass are no repeats."""

    epoch = 0

    def __len__(self):
        return len(DOCS)

    def __getitem__(self, index):
        return [token + 10_000 * self.epoch for token in DOCS[index]]

    def set_epoch(self, epoch):
        self.epoch = epoch


@both_ways
@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=2, max_size=5))
def test_ranks_batch_size_and_steps_change_with_no_token_lost_or_repeated(split, shapes):
    packed, batches, states = PackedDataset(Laps(), 48, split=split), [], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packer, "_WINDOW_DOCUMENTS", 6)
        for world, batch_size, steps in [*shapes, (2, 8, 8)]:
            more, states = job(packed, world, states, batch_size, steps)
            batches += more
    found = counts(batches)
    assert max(found.values()) == 1
    assert set(flat(DOCS)) <= found.keys()
    for piece in pieces(batches):  # Each is part of one document.
        first, last = piece[0] % 10_000, piece[-1] % 10_000
        (document,) = (doc for doc in DOCS if doc[0] <= first <= last <= doc[-1])
        assert piece == list(range(piece[0], piece[-1] + 1))
        assert split or len(piece) == len(document)


@both_ways
def test_one_rank_finishes_the_pass_over_compressed_files_that_three_began(split, tmp_path):
    for part in range(6):
        lines = "\n".join(map(json.dumps, DOCS[part::6]))
        (tmp_path / f"{part}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    packed = PackedDataset(JsonLinesDataset(tmp_path), 48, split=split)
    begun, states = job(packed, 3, steps=2)
    (alone := loader(packed, 5, shuffle=True)).load_state_dict(states)
    assert sorted(tokens([*begun, *alone])) == flat(DOCS)
    assert sorted(tokens(alone)) == flat(DOCS)


@pytest.mark.parametrize("kind", ["indexed", "table", "stream"])
def test_ranks_share_no_token_and_leave_none_out(kind):
    packed = PackedDataset(KINDS[kind][0](), 8)
    assert max(counts(job(packed, 4, steps=15)[0]).values()) == 1
    assert sorted(counts(job(packed, 4, steps=45)[0])) == flat(DOCS)


def test_ranks_repeat_no_document_at_the_uneven_end_of_a_stream():
    packed = PackedDataset(Stream(7, lambda index: [index + 2]), 1)
    ranks = [tokens(loader(packed, 1, shard=(rank, 2), steps_per_epoch=6)) for rank in range(2)]
    assert ranks == [[2, 4, 6, 8, 2, 4], [3, 5, 7, 3, 5, 7]]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_another_rank_resumes_exactly_from_the_first_ranks_state(kind):
    def make(rank):
        packed = PackedDataset(KINDS[kind][0](), 16, split=False)
        return loader(packed, shuffle=True, shard=(rank, 2), steps_per_epoch=6)

    first, second, expected = make(0), make(1), epochs(make(1), 3)[8:]
    list(first), list(itertools.islice(first, 2))
    second.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match="pass the list"):
        assert same(epochs(second, 2), expected)


def test_states_that_cannot_be_exact_are_refused_and_change_nothing():
    packed = PackedDataset(DOCS, 16)
    _, two = job(packed, 2)
    _, three = job(packed, 3, two)
    _, later = job(packed, 2, two)
    fresh = loader(packed, shuffle=True, shard=(1, 3), steps_per_epoch=3)
    for states, message in [
        (two[0], "pass the list"),
        (three[0], "pass the list"),
        ([two[0], two[0]], "1 of the states of 2 ranks"),
        ([two[0], later[1]], "same step|epoch"),
        (job(PackedDataset(DOCS, 32), 3)[1], "seq_len was 32"),
        (job(PackedDataset(DOCS[1:], 16), 3)[1], "documents was 89"),
    ]:
        with pytest.raises(ValueError, match=message):
            fresh.load_state_dict(states)
    assert same(fresh, job(packed, 3)[0][3:6])

    stream = PackedDataset(KINDS["stream"][0](), 16)
    with pytest.raises(ValueError, match="can't be divided again"):
        job(stream, 3, job(stream, 2)[1])


def test_a_second_epoch_of_an_iterator_is_refused_since_it_would_lose_documents():
    list(once := loader(PackedDataset(iter(DOCS), 16), steps_per_epoch=2))
    with pytest.raises(ValueError, match="documents are an iterator"):
        iter(once)


def test_a_checkpoint_of_a_huge_corpus_is_small_and_resumes_at_once():
    packed = PackedDataset(Calls(10**11, lambda index: [index % 1000 + 2] * 50), 4096)
    _, states = job(packed, 4)
    assert max(len(json.dumps(state)) for state in states + job(packed, 2, states)[1]) < 1500


FROZEN = Path(__file__).with_name("checkpoints_v1.json")


def frozen_case(name):
    docs = [[2 + number] * (1 + number * 7 % 23) for number in range(3000)]
    source = docs if name.startswith("indexed") else Stream(3000, docs.__getitem__)
    packed = PackedDataset(source, 32, split=name.endswith("split"), eos=EOS)
    return loader(packed, shuffle=True, shard=(1, 2), steps_per_epoch=200)


@pytest.mark.parametrize("name", ["indexed split", "indexed whole", "stream whole"])
def test_checkpoints_of_version_1_give_the_batch_that_followed_them(name):
    case = json.loads(FROZEN.read_text())[name]
    (resumed := frozen_case(name)).load_state_dict(case["state"])
    assert next(iter(resumed))["input_ids"].tolist() == case["next"]
