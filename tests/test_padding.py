from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import PadCollate, default_collate, trim_padding

quick = settings(derandomize=True, deadline=None)
sequences = st.lists(st.lists(st.integers(1, 99), max_size=12), min_size=1, max_size=6)
sides = st.sampled_from(["left", "right"])


@quick
@given(sequences, sides, st.integers(1, 8))
def test_the_mask_recovers_every_sequence(rows, side, multiple):
    padded, mask = PadCollate(-1, side=side, multiple_of=multiple)(rows)
    assert [row[real].tolist() for row, real in zip(padded, mask, strict=True)] == rows
    assert (padded[~mask] == -1).all()
    assert padded.shape[1] % multiple == 0
    assert padded.shape[1] - max(map(len, rows)) < multiple
    assert (np.diff(mask.astype(int)) * (1 if side == "left" else -1) >= 0).all()


@quick
@given(sequences, sides, st.sampled_from([1, 2, 8]))
def test_trimming_undoes_padding_to_a_fixed_width(rows, side, multiple):
    wide = PadCollate(side=side, multiple_of=32)(rows)
    tight = PadCollate(side=side, multiple_of=multiple)(rows)
    np.testing.assert_equal(trim_padding(wide, 1, side=side, multiple_of=multiple), tight)
    np.testing.assert_equal(trim_padding(wide[0], side=side, multiple_of=multiple), tight[0])


def test_fields_get_their_own_values_and_the_rest_collate_as_usual():
    samples = [
        {"id": "a", "ids": [5, 6, 7], "labels": [1, 2, 3], "score": 0.5},
        {"id": "b", "ids": [8], "labels": [4], "score": 1.5},
    ]
    batch = PadCollate({"labels": -100})(samples)
    assert list(batch) == ["id", "ids", "labels", "score", "mask"]
    assert batch["id"] == ["a", "b"]
    assert batch["ids"].tolist() == [[5, 6, 7], [8, 0, 0]]
    assert batch["labels"].tolist() == [[1, 2, 3], [4, -100, -100]]
    assert batch["score"].tolist() == [0.5, 1.5]


def test_a_tokenisers_mask_is_never_padded_with_the_pad_token():
    samples = [{"ids": [5, 6], "attention_mask": [1, 1]}, {"ids": [7], "attention_mask": [1]}]
    batch = PadCollate(1, mask=None)(samples)
    assert batch["ids"].tolist() == [[5, 6], [7, 1]]
    assert batch["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_source_and_target_get_a_mask_each():
    collate = PadCollate(fields=[0, 1], mask={"source": 0, "target": 1}, multiple_of=2)
    one_hot = np.eye(3)
    *_, label, source, target = collate([([1], [1, 2, 3], one_hot[0]), ([1, 2], [1], one_hot[1])])
    assert label.shape == (2, 3)
    assert source.sum(1).tolist() == [1, 2]
    assert target.sum(1).tolist() == [3, 1]


def test_frames_of_features_match_torchs_pad_sequence():
    import torch

    frames = [torch.randn(length, 4) for length in (3, 1, 5)]
    expected = torch.nn.utils.rnn.pad_sequence(frames, batch_first=True, padding_value=-np.inf)
    batch = PadCollate(-np.inf, mask=None)(frames)
    assert batch.dtype == np.float32
    np.testing.assert_array_equal(batch, expected.numpy())


@pytest.mark.parametrize(("value", "dtype"), [(0, "uint16"), (0.0, "uint16"), (-100, "int32")])
def test_the_dtype_widens_only_for_a_value_that_does_not_fit(value, dtype):
    batch = PadCollate(value, mask=None)([np.array([65535], "uint16"), []])
    assert batch.dtype == dtype
    assert batch.tolist() == [[65535], [value]]


Pair = namedtuple("Pair", "tokens label")


@dataclass
class Record:
    tokens: list
    label: int


@pytest.mark.parametrize("kind", [Pair, Record])
def test_records_keep_their_type_unless_a_mask_is_added(kind):
    samples = [kind([1, 2], 0), kind([3], 1)]
    batch = PadCollate(mask=None)(samples)
    assert type(batch) is kind
    assert batch.tokens.tolist() == [[1, 2], [3, 0]]
    assert len(PadCollate()(samples)) == 3


@pytest.mark.parametrize(
    ("options", "second", "message"),
    [
        ({}, {"x": None}, "field 'x' of row 1: None is no sequence"),
        ({}, {}, "field 'x' of row 1: it is missing"),
        ({}, {"x": np.ones((2, 3))}, r"row 1: its items have shape \(3,\)"),
        ({"fields": ["y"]}, {"x": [1]}, "no field 'y'"),
        ({"value": {"y": 1}}, {"x": [1]}, "no field 'y'"),
        ({"side": "top"}, {"x": [1]}, "side"),
    ],
)
def test_what_cannot_be_padded_is_named(options, second, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)([{"x": [1, 2]}, second])


def test_trimming_keeps_pad_tokens_inside_and_leaves_other_fields():
    import torch

    batch = default_collate([{"ids": np.array([0, 4, 0, 5, 0, 0]), "image": np.ones(3)}] * 2)
    for given_batch in (batch, {name: torch.tensor(array) for name, array in batch.items()}):
        trimmed = trim_padding(given_batch, "ids")
        assert type(trimmed["ids"]) is type(given_batch["ids"])
        assert trimmed["ids"].tolist() == [[0, 4, 0, 5]] * 2
        assert np.asarray(trimmed["ids"]).flags.c_contiguous
        assert trimmed["image"] is given_batch["image"]
        assert given_batch["ids"].shape[1] == 6
    with pytest.raises(ValueError, match="no field 'image' in what has the shape of field 'ids'"):
        trim_padding(batch, "ids", fields=["image"])
