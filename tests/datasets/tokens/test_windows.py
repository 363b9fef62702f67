"""Windows of token files, by index and through a loader."""

import json
import os
import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader
from feedline.datasets import MixedDataset, TokenDataset
from feedline.datasets._storage import mapped
from tests.datasets.tokens.files import WITH_A_TYPE, write_bare, write_llm_c, write_npy
from tests.support import epochs


@pytest.fixture
def shards(tmp_path):
    """Each token is its own position, over files of two types."""
    write_llm_c(tmp_path / "0.bin", range(101))
    write_llm_c(tmp_path / "1.bin", range(101, 104), "uint32")
    write_npy(tmp_path / "2.npy", range(104, 330))
    return tmp_path


def first_tokens(batches):
    return [token for batch in batches for token in batch["input_ids"][:, 0].tolist()]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    files=st.lists(
        st.tuples(st.sampled_from([write_bare, *WITH_A_TYPE]), st.integers(0, 30)), max_size=5
    ),
    seq_len=st.integers(1, 9),
    shift=st.booleans(),
    can_map=st.booleans(),
)
def test_windows_are_those_of_the_files_laid_end_to_end(
    tmp_path_factory, files, seq_len, shift, can_map
):
    folder, total = tmp_path_factory.mktemp("tokens"), 0
    for number, (write, length) in enumerate([(write_bare, 10), *files]):
        write(folder / f"{number}.bin", range(total, total + length))
        total += length
    expected = np.arange((total - shift) // seq_len * seq_len).reshape(-1, seq_len)
    order = np.random.default_rng(0).permutation(len(expected))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped, "_MOST_MAPPED", mapped._MOST_MAPPED * can_map)
        dataset = TokenDataset(folder, seq_len, dtype="uint16", shift=shift)
        assert [sample["input_ids"].tolist() for sample in dataset] == expected.tolist()
        (batch,) = DataLoader(dataset, batch_sampler=[order], num_workers=0)
    assert list(batch) == ["input_ids", "labels"][: 1 + shift]
    for by, column in enumerate(batch.values()):
        np.testing.assert_array_equal(column, expected[order] + by, strict=True)


def test_every_kind_of_worker_gives_what_a_plain_loop_would(shards, workers):
    dataset = TokenDataset(shards, 8, shift=True)
    expected = epochs(list(dataset), 4, shuffle=True, num_workers=0, count=1)
    assert epochs(dataset, 4, shuffle=True, count=1, **workers) == expected


def test_batches_are_gathered_whole_also_from_a_mixture(shards, monkeypatch):
    monkeypatch.setattr(TokenDataset, "_read", lambda *_: pytest.fail("read sample by sample"))
    parts = [TokenDataset(shards / name, 5) for name in ("0.bin", "2.npy")]
    for dataset in (parts[0], MixedDataset(parts, [1, 1])):
        assert len(first_tokens(DataLoader(dataset, 4, num_workers=0))) == len(dataset)


def test_a_mixture_takes_tokens_by_weight_and_moves_on_each_epoch(shards):
    parts = [TokenDataset(shards / name, 5, shift=True) for name in ("0.bin", "2.npy")]
    mixture = MixedDataset(parts, [3, 1], length=40)
    tokens = np.concatenate([batch["input_ids"] for batch in DataLoader(mixture, 8, shuffle=True)])
    assert (np.count_nonzero(tokens < 101), np.count_nonzero(tokens >= 104)) == (150, 50)

    first, second = epochs(mixture, 8, shuffle=True, num_workers=0)
    of_lists = MixedDataset([list(part) for part in parts], [3, 1], length=40)
    assert [first, second] == epochs(of_lists, 8, shuffle=True, num_workers=0)
    assert first != second


def test_ranks_share_the_windows_and_resume_exactly(shards):
    def loader(rank):
        dataset = TokenDataset(shards, 11)
        return DataLoader(dataset, 5, shuffle=True, seed=3, shard=(rank, 2), num_workers=0)

    wholes = [first_tokens(loader(rank)) for rank in range(2)]
    assert sorted(wholes[0] + wholes[1]) == list(range(0, 330, 11))
    first, second = loader(1), loader(1)
    batches = iter(first)
    head = first_tokens(islice(batches, 1))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + first_tokens(second) == wholes[1]


def test_a_checkpoint_follows_moved_files_but_not_other_tokens(tmp_path):
    def loader(name, tokens, seq_len=7):
        return DataLoader(TokenDataset(write_llm_c(tmp_path / name, tokens), seq_len), 2)

    state = loader("a.bin", range(20)).state_dict()
    loader("b.bin", range(20)).load_state_dict(state)
    with pytest.raises(ValueError, match="tokens was"):
        loader("c.bin", range(1, 21)).load_state_dict(state)
    with pytest.raises(ValueError, match="seq_len was 7 and is now 8"):
        loader("d.bin", range(20), 8).load_state_dict(state)


def test_samples_are_the_callers_own_and_a_pickle_holds_no_tokens(tmp_path):
    dataset = TokenDataset(write_npy(tmp_path / "a.npy", range(50_000), "int64"), 4, shift=True)
    sample = dataset[-1]
    sample["input_ids"][:] = 0
    assert sample["labels"].tolist() == [49_993, 49_994, 49_995, 49_996]
    assert len(pickled := pickle.dumps(dataset)) < 2000
    assert pickle.loads(pickled)[-1]["input_ids"][0] == dataset[-1]["input_ids"][0] == 49_992


def test_no_indices_give_no_samples(shards):
    assert TokenDataset(shards, 8).__getitems__([]) == []


def test_a_subclass_reads_in_its_own_way(shards):
    class Firsts(TokenDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["input_ids"][0]

    assert next(iter(DataLoader(Firsts(shards, 8), 3, num_workers=0))).tolist() == [0, 8, 16]
    assert Firsts(shards, 8).__getitems__([2, 1]) == [16, 8]


@pytest.mark.posix
def test_a_file_that_is_cut_while_mapped_is_an_error_and_no_crash(tmp_path):
    dataset = TokenDataset(write_npy(tmp_path / "a.npy", range(50_000)), 8)
    assert dataset[0]["input_ids"][7] == 7
    os.truncate(tmp_path / "a.npy", 100)
    with pytest.raises(OSError, match=r"a\.npy has changed.*while loading sample"):
        list(DataLoader(dataset, 4, shuffle=True, num_workers=0))


@pytest.mark.linux
def test_files_that_end_near_a_page_are_mapped_together_and_unmapped_after_use(tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(tmp_path))

    ends = np.cumsum([2048, 0, 2047, 2049, 1, 4096])
    for number, tokens in enumerate(np.split(np.arange(ends[-1]), ends[:-1])):
        write_bare(tmp_path / f"{number}.bin", tokens)
    dataset = TokenDataset(tmp_path, 5, dtype="uint16", shift=True)
    labels = [sample["labels"] for sample in dataset.__getitems__(range(len(dataset)))]
    assert np.array_equal(np.ravel(labels), np.arange(1, ends[-1]))
    assert mappings() == 5
    del dataset
    assert mappings() == 0


@pytest.mark.linux
def test_a_trillion_tokens_are_read_without_being_mapped(tmp_path):
    for name in ("a.bin", "b.bin"):
        with (tmp_path / name).open("wb") as file:
            file.seek(10**12 - 4)
            file.write(np.array([5, 6], np.uint16).tobytes())
    dataset = TokenDataset(tmp_path, 1000, dtype="uint16")
    assert len(dataset) == 10**9
    assert dataset[len(dataset) // 2 - 1]["input_ids"][-3:].tolist() == [0, 5, 6]
    assert next(iter(DataLoader(dataset, 4, shuffle=True, num_workers=0)))["input_ids"].size == 4000
    for sample in dataset.__getitems__([-1] * 3):
        assert sample["input_ids"][-3:].tolist() == [0, 5, 6]
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


def test_what_checkpoints_record_of_the_files_stays_as_released(shards):
    (shards / "2.npy").unlink()  # NumPy may change how it pads a header.
    state = DataLoader(TokenDataset(shards, 8), 2).state_dict()
    fingerprint = json.loads(state["position"])["fingerprint"]
    assert fingerprint.items() >= {"tokens": "crc32 eeedef13", "seq_len": 8}.items()
