"""A cached sample is the dataset's, in type and in value, or else it is read again."""

import collections
import copy
import dataclasses
import enum
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import feedline
from feedline.datasets import CachedDataset, MappedDataset, MixedDataset, Subset
from feedline.images import RandomResizedCrop
from tests.datasets.cache.counted import Counted, Pair, Record, exactly, picture, read_all
from tests.support import Calls, epochs

pytestmark = pytest.mark.filterwarnings("error:CachedDataset")


def second_read(sample):
    """What the cache gives once it has kept the sample."""
    source = [sample]
    cached = CachedDataset(source)
    assert cached[0] is sample
    source[0] = "read again"
    return cached[0]


dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
some_arrays = arrays.arrays(
    dtypes | arrays.array_dtypes(max_size=2), arrays.array_shapes(min_dims=0, min_side=0)
)
keys = st.none() | st.integers() | st.text(st.characters()) | st.binary() | st.tuples(st.booleans())
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.binary().map(bytearray),
    st.binary().map(memoryview),
    some_arrays,
    some_arrays.map(np.transpose),
    arrays.arrays(arrays.scalar_dtypes(), ()).map(lambda array: array[()]),
)
samples = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Record, inner),
    ),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(samples)
def test_a_sample_comes_back_with_its_types_and_values(sample):
    assert exactly(second_read(sample)) == exactly(sample)


def test_unusual_values_come_back_too(tmp_path):
    import ml_dtypes

    mapped = np.memmap(tmp_path / "rows", np.int16, "w+", shape=(2, 3))
    mapped[:] = 7
    halves = np.array([1.5], ml_dtypes.bfloat16)
    sample = [mapped[1], halves, "\ud83d\ude00", {"tuple": [1]}, np.str_(""), np.arange(9)[::-2]]
    assert exactly(second_read(sample)) == exactly(sample)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_a_pil_image_keeps_its_pixels_palette_and_info(mode):
    image = PIL.Image.linear_gradient("L").resize((5, 9)).convert("RGB" if mode == "P" else "L")
    image = image.convert(mode)
    image.info.update(dpi=(72, 72), exif=b"\0\1")
    assert exactly(second_read(image)) == exactly(image)


def test_torch_tensors_stay_tensors():
    import torch

    tensors = [torch.rand(2, 3).T, torch.tensor(3), torch.rand(4).bfloat16(), torch.zeros(0, 2) > 1]
    tensors.append(torch.tensor(1.5).bfloat16())
    for kept, tensor in zip(second_read(tensors), tensors, strict=True):
        assert (type(kept), kept.dtype) == (torch.Tensor, tensor.dtype)
        assert torch.equal(kept, tensor)
    with pytest.warns(UserWarning, match="torch.Tensor"):
        assert second_read(torch.rand(1, requires_grad=True)) == "read again"
    with pytest.warns(UserWarning, match="random numbers"):
        CachedDataset(Calls(1, lambda _: torch.rand(1)))[0]


def test_paddle_tensors_stay_tensors():
    import paddle

    tensors = [paddle.rand([2, 3]), paddle.to_tensor(3), paddle.ones([2], "bfloat16")]
    for kept, tensor in zip(second_read(tensors), tensors, strict=True):
        assert (type(kept), kept.dtype) == (paddle.Tensor, tensor.dtype)
        assert exactly(kept.numpy()) == exactly(tensor.numpy())
    CachedDataset(Calls(1))[0]
    with pytest.warns(UserWarning, match="random numbers"):
        CachedDataset(Calls(1, lambda _: paddle.rand([1])))[0]


def _opened_png():
    PIL.Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    return PIL.Image.open(file)


def _holds_itself():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (collections.defaultdict(list), "collections.defaultdict"),
        (enum.IntEnum("Label", "CAT").CAT, "Label"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (np.array([None]), "dtype object"),
        (np.bytes_(b"a\0"), "bytes_"),
        (memoryview(np.zeros(2)), "memoryview"),
        (_opened_png(), "PngImageFile"),
        (_holds_itself(), "RecursionError"),
        ([collections.namedtuple("Twin", "a")(1) for _ in range(2)], "called Twin"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_come_back_exactly_is_read_again_with_a_warning(value, named):
    with pytest.warns(UserWarning, match=named):
        assert second_read({"field": value}) == "read again"


def test_a_class_that_cannot_be_imported_is_learnt_from_one_read(tmp_path, folder):
    @dataclasses.dataclass(slots=True)
    class Local:
        index: int

    source = Counted(tmp_path / "log", 24, Local)
    cached = CachedDataset(source, path=folder)
    assert list(cached) == [Local(index) for index in range(24)]
    source.reads()
    assert list(copy.copy(cached)) == list(copy.deepcopy(cached)) == list(cached)
    assert source.reads() == [0]


def test_a_transform_that_writes_into_samples_spoils_nothing(source, path):
    def brighten(sample):
        sample[0][...] += 100
        return sample

    expected = epochs(MappedDataset(source, brighten), 4, count=3, num_workers=0)
    cached = CachedDataset(source, path=path)
    assert epochs(MappedDataset(cached, brighten), 4, count=3, num_workers=0) == expected


class Noisy:
    """Draws once for each odd sample."""

    def __init__(self, draw):
        self.draw, self.own = draw, np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.draw(self) if index % 2 else 0.5


IN_MODULE, STATELESS = np.random.default_rng(0), random.SystemRandom()
DRAWS = {
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.normal(),  # Every second call only uses up a saved number.
    "rng": lambda _: feedline.rng().random(),
    "held": lambda dataset: dataset.own.random(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_samples_that_draw_are_not_frozen_and_the_others_are_kept(draw):
    with pytest.warns(UserWarning, match="freeze its augmentation") as caught:
        batches = epochs(cached := CachedDataset(Noisy(draw)), 4, num_workers=0)
    assert batches == epochs(Noisy(draw), 4, num_workers=0)
    assert (len(caught), cached._status().hits) == (1, 4)


def test_draws_from_a_generator_in_the_datasets_module_are_not_frozen():
    cached = CachedDataset(Noisy(lambda _: IN_MODULE.random()))
    with pytest.warns(UserWarning, match="freeze its augmentation"):
        assert cached[1] != cached[1]
    assert (cached[0], cached._status().samples) == (0.5, 1)


def test_a_random_crop_is_not_frozen_in_another_loaders_thread():
    cached = CachedDataset(MappedDataset([picture(1)[0]], RandomResizedCrop(4)))
    with pytest.warns(UserWarning, match="freeze its augmentation"), ThreadPoolExecutor() as pool:
        pool.submit(cached.__getitem__, 0).result()
    assert cached._status().samples == 0


def test_the_warning_of_any_workers_reaches_the_trainer_once(workers):
    with pytest.warns(UserWarning, match="freeze its augmentation") as caught:
        batches = epochs(CachedDataset(Noisy(DRAWS["rng"])), 2, **workers)
    assert sum("CachedDataset" in str(each.message) for each in caught) == 1
    assert batches == epochs(Noisy(DRAWS["rng"]), 2, num_workers=0)


def test_the_trainers_draws_are_not_taken_for_a_thread_safe_datasets():
    def read_while_another_thread_draws(index):
        (other := threading.Thread(target=random.random)).start()
        other.join()
        return index

    cached = CachedDataset(Calls(8, read_while_another_thread_draws, thread_safe=True))
    epochs(cached, 2, num_workers=2, worker_mode="thread")
    assert cached._status().hits == 8


class AddsTheEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, index):
        return index + 100 * self.epoch


def test_a_transform_that_is_told_the_epoch_directly_is_never_served_stale(path):
    transform = AddsTheEpoch()
    with pytest.warns(UserWarning, match=r"dataset\.function has a set_epoch"):
        cached = CachedDataset(Calls(3, transform), path=path)
    assert list(Subset(cached, range(3))) == [0, 1, 2]
    transform.set_epoch(1)
    assert list(Subset(cached, range(3))) == [100, 101, 102]


def test_a_mixture_goes_on_inside_a_cache_and_uses_one_inside_it(source):
    def mixed(part):
        return MixedDataset([part, Calls(5, picture)], [3, 1], length=16)

    expected = epochs(mixed(source), 4, count=4, num_workers=0)
    with pytest.warns(UserWarning, match="set_epoch"):
        assert epochs(CachedDataset(mixed(source)), 4, count=4, num_workers=0) == expected
    source.reads()
    assert epochs(mixed(CachedDataset(source)), 4, count=4, num_workers=0) == expected
    assert source.reads() == list(range(24))


def test_a_dataset_whose_length_changes_is_no_longer_cached():
    cached = CachedDataset(rows := [1, 2, 3])
    assert read_all(cached) == read_all(rows)
    del rows[0]
    with pytest.warns(UserWarning, match="from 3 to 2"):
        assert read_all(cached) == read_all(rows)


def test_other_keys_mean_what_they_mean_to_the_dataset():
    cached = CachedDataset({0: "zero", -1: "minus one", "a": "letter", 3: "three"})
    with pytest.warns(UserWarning, match="integers from 0 to 3"):
        found = [cached[key] for key in (3, np.int8(3), -1, "a", -1)]
    assert found == ["three", "three", "minus one", "letter", "minus one"]
    assert cached._status().hits == 1
    with pytest.raises(KeyError):
        cached[4]
