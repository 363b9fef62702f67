import importlib
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader, PadCollate, default_collate, trim_padding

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
    assert batch.dtype == torch.float32
    assert torch.equal(batch, expected)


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
        ({}, {"x": None}, "field 'x' of row 1: None is not a sequence"),
        ({}, {}, "field 'x' of row 1: it is missing"),
        ({}, {"x": np.ones((2, 3))}, r"row 1: its items have shape \(3,\)"),
        ({"fields": ["y"]}, {"x": [1]}, "no field 'y'"),
        ({"value": {"y": 1}}, {"x": [1]}, "no field 'y'"),
        ({"side": "top"}, {"x": [1]}, "side"),
        ({"length": 2}, {"x": [1, 2, 3]}, "field 'x' of row 1: its length is 3, .* length=2"),
        ({"length": {"x": 0}}, {"x": [1]}, "length must be at least 1"),
        ({"length": {"y": 4}}, {"x": [1]}, "no field 'y'"),
        ({"axis": 1}, {"x": [1]}, r"field 'x' of row 0: it has shape \(2,\), so it has no axis 1"),
        ({"fields": ["x.y"]}, {"x": [1]}, "no field 'y' in field 'x'"),
    ],
)
def test_what_cannot_be_padded_is_named(options, second, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)([{"x": [1, 2]}, second])


def padded_by_hand(arrays, value, axis, width, side):
    rows, masks = [], []
    for array in arrays:
        gap, widths = width - array.shape[axis], [(0, 0)] * array.ndim
        widths[axis] = (gap, 0) if side == "left" else (0, gap)
        rows.append(np.pad(array, widths, constant_values=value))
        masks.append(np.pad(np.ones(array.shape[axis], bool), widths[axis]))
    return np.stack(rows), np.stack(masks)


@dataclass
class Holder:
    inner: object
    number: int


# How each kind of container holds a value beside a number, and the value's key and name in it.
CONTAINERS = [
    (lambda inner, number: {"inner": inner, "number": number}, "inner", "inner"),
    (lambda inner, number: {"a.b": inner, "number": number}, "a.b", "a.b"),
    (lambda inner, number: (number, inner), 1, "1"),
    (Pair, 0, "tokens"),
    (Holder, "inner", "inner"),
]


def plain(tree):
    """Containers as (type, contents), so that NumPy can compare them."""
    if isinstance(tree, (dict, tuple, Holder)):
        fields = (
            enumerate(tree) if isinstance(tree, tuple) else getattr(tree, "__dict__", tree).items()
        )
        return type(tree).__name__, [(key, plain(value)) for key, value in fields]
    return str(np.asarray(tree).dtype), tuple(tree.shape), tree.tolist()


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@quick
@given(st.data(), st.lists(st.sampled_from(CONTAINERS), max_size=3), sides, st.integers(1, 4))
def test_any_axis_nesting_and_length_match_padding_by_hand(
    framework, data, nesting, side, multiple
):
    module = importlib.import_module(framework)
    convert = module.to_tensor if framework == "paddle" else module.asarray
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    sizes = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=4))
    length = data.draw(st.none() | st.integers(max(1, *sizes), 9))
    dtype = data.draw(st.sampled_from(["int32", "int64", "float32"]))
    arrays, rng = [], np.random.default_rng(0)
    for shape[axis] in sizes:
        arrays.append(rng.integers(1, 99, shape).astype(dtype))

    def nested(value, number):
        for make, _, _ in reversed(nesting):
            value = make(value, number)
        return {"x": value}

    path = ("x", *(key for _, key, _ in nesting))
    field = data.draw(st.sampled_from([path, ".".join(["x", *(name for *_, name in nesting)])]))
    settings = {"value": -1, "axis": axis, "length": length}
    if data.draw(st.booleans()):
        settings = {name: {field: setting} for name, setting in settings.items()}
    collate = PadCollate(**settings, fields=[field], side=side, multiple_of=multiple)
    batch = collate([nested(convert(array), number) for number, array in enumerate(arrays)])

    width = length or -(-max(sizes) // multiple) * multiple
    padded, mask = padded_by_hand(arrays, -1, axis, width, side)
    assert plain(batch) == plain({**nested(padded, np.arange(len(sizes))), "mask": mask})
    assert type(batch["mask"]) is type(convert(mask))


def detections(convert=np.asarray):
    return [
        (
            convert(np.ones((3, 2, 2), "float32")),
            {"boxes": convert(np.ones((count, 4), "float32")), "labels": [7] * count, "id": count},
        )
        for count in (2, 0, 1)
    ]


def test_naming_a_nested_dict_pads_its_sequences():
    collate = PadCollate({"1.labels": -1, 1: 9}, fields=[1], length={1: 3})
    image, target, mask = collate(detections())
    assert image.shape == (3, 3, 2, 2)
    assert target["boxes"][:, :, 0].tolist() == [[1, 1, 9], [9, 9, 9], [1, 9, 9]]
    assert target["labels"].tolist() == [[7, 7, -1], [-1, -1, -1], [7, -1, -1]]
    assert target["id"].tolist() == mask.sum(1).tolist() == [2, 0, 1]


def test_nested_fields_are_padded_only_if_they_are_named():
    batch = PadCollate(multiple_of=4)([{"ids": [1], "extra": {"pose": np.ones(3)}}] * 2)
    assert (batch["ids"].shape, batch["extra"]["pose"].shape) == ((2, 4), (2, 3))
    with pytest.raises(ValueError, match=r"\[1\]\['boxes'\].* Name others in `fields`"):
        PadCollate()(detections())
    with pytest.raises(ValueError, match="Name nested sequences in `fields`"):
        PadCollate()([{"target": {"boxes": [1]}}])


def test_a_real_key_wins_over_a_path():
    sample = {"a.b": [1], ("a", "b"): [2], "a": {"b": np.array([3])}}
    batch = PadCollate(fields=["a.b", ("a", "b")], length=2)([sample])
    assert (batch["a.b"].tolist(), batch["a", "b"].tolist()) == ([[1, 0]], [[2, 0]])
    assert batch["a"]["b"].tolist() == [[3]]


def test_a_sequence_that_is_too_long_is_named_by_its_index():
    collate = PadCollate(fields=["1.boxes"], length=1)
    loader = DataLoader(detections(), batch_sampler=[[2, 0]], collate_fn=collate, num_workers=0)
    with pytest.raises(ValueError, match=r"field '1\.boxes' of index 0: its length is 2"):
        list(loader)


def test_an_empty_list_is_an_empty_sequence_along_any_axis():
    import torch

    audio, mask = PadCollate(axis=-1)([[], torch.ones(2, 3, dtype=torch.bfloat16)])
    assert (audio.shape, audio.dtype) == ((2, 2, 3), torch.bfloat16)
    assert (mask.dtype, mask.sum(1).tolist()) == (torch.bool, [0, 3])


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_gets_tensors_and_ours_gets_arrays(workers):
    import torch

    samples, options = detections(torch.tensor), {"collate_fn": PadCollate(fields=[1])}
    for loader, kind in [(torch.utils.data.DataLoader, torch.Tensor), (DataLoader, np.ndarray)]:
        [(image, target, mask)] = loader(samples, 3, num_workers=workers, **options)
        assert {type(field) for field in (image, *target.values(), mask)} == {kind}


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_keeps_tensors_gives_them_from_any_worker(framework, workers):
    module = importlib.import_module(framework)
    samples = detections(module.tensor if framework == "torch" else module.to_tensor)
    collate = PadCollate(fields=[1])
    [batch] = DataLoader(samples, 3, num_workers=workers, collate_fn=collate._keeping_tensors())
    image, target, mask = batch
    assert all(isinstance(field, module.Tensor) for field in (image, *target.values(), mask))
    assert plain(batch) == plain(collate(detections()))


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
    with pytest.raises(ValueError, match="no field 'image' in the fields that are shaped like"):
        trim_padding(batch, "ids", fields=["image"])


def test_floats_are_widened_for_a_value_that_would_overflow():
    batch = PadCollate(-1e9, mask=None)([np.ones(1, "f2"), np.ones(2, "f2")])
    assert batch.tolist() == [[1, -1e9], [1, 1]]
