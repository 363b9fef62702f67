import numpy as np
import pytest

import feedline
from feedline import DataLoader
from feedline.datasets import ArrayDataset, MappedDataset, TableDataset
from tests.datasets.tables.files import Runs
from tests.support import Calls, StatefulStream, Stream, epochs, lists

KINDS = {
    "indexed": lambda: Calls(23),
    "arrays": lambda: ArrayDataset(np.arange(23)),
    "stream": lambda: Stream(23),
    "stateful stream": lambda: StatefulStream(23),
    "table": lambda: TableDataset(Runs([9, 14])),
}


def number(sample):
    """The number in a sample, or the numbers in a batch."""
    value = sample["id"] if isinstance(sample, dict) else sample
    return value[0] if isinstance(value, tuple) else value


def negated(dataset, batched):
    if batched:
        return MappedDataset(dataset, lambda samples: [-number(s) for s in samples], batched=True)
    return MappedDataset(dataset, lambda sample: -number(sample))


@pytest.mark.filterwarnings("ignore:.*replayed")
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_function_is_applied_and_the_order_is_kept_when_resuming(kind, batched):
    options = {"batch_size": 4, "shuffle": True, "seed": 1, "shard": (1, 2)}
    expected = [(-number(b)).tolist() for b in DataLoader(KINDS[kind](), **options, num_workers=0)]
    loader = DataLoader(negated(KINDS[kind](), batched), **options, num_workers=2)
    assert lists(loader) == expected
    loader.set_epoch(0)
    next(iter(loader))
    resumed = DataLoader(negated(KINDS[kind](), batched), **options, num_workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == expected[1:]


@pytest.mark.parametrize("kind", ["indexed", "stream", "table"])
def test_a_batched_function_gets_whole_batches(kind):
    sizes = MappedDataset(KINDS[kind](), lambda batch: [len(batch)] * len(batch), batched=True)
    assert lists(DataLoader(sizes, 20, num_workers=0)) == [[20] * 20, [3] * 3]


@pytest.mark.parametrize("kind", ["indexed", "stream", "table"])
def test_the_functions_draws_do_not_depend_on_the_workers(kind):
    noisy = MappedDataset(KINDS[kind](), lambda _: np.random.rand() + feedline.rng().random())
    inline = epochs(noisy, 4, num_workers=0)
    assert inline == epochs(noisy, 4, num_workers=2)
    assert inline[0] != inline[1]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["indexed", "table"])
def test_a_plain_loop_gets_the_mapped_samples(kind, batched):
    assert list(negated(negated(KINDS[kind](), batched), not batched)) == list(range(23))


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", ["indexed", "stream", "table"])
def test_only_the_sample_that_the_function_fails_on_is_skipped(kind, batched):
    def checked(sample):
        return number(sample) + 0 * (1 // int(number(sample) - 5))

    function = (lambda samples: list(map(checked, samples))) if batched else checked
    dataset = MappedDataset(KINDS[kind](), function, batched=batched)
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(dataset, 4, num_workers=0))
    kept = np.concatenate(list(DataLoader(dataset, 4, num_workers=0, on_error="skip")))
    assert kept.tolist() == [index for index in range(23) if index != 5]


@pytest.mark.parametrize("result", [[], {"a": 1, "b": 2}, None])
def test_a_batched_function_has_to_give_as_many_samples(result):
    dataset = MappedDataset(range(4), lambda _: result, batched=True)
    with pytest.raises(ValueError, match="It was given 2, and returned"):
        list(DataLoader(dataset, 2, num_workers=0))


@pytest.mark.parametrize(("arguments", "name"), [(("path", abs), "dataset"), (([], 1), "function")])
def test_a_bad_argument_is_named(arguments, name):
    with pytest.raises(TypeError, match=f"{name} must"):
        MappedDataset(*arguments)
