"""The same seeded script through torch's loader and ours."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from feedline.torch import DataLoader
from tests.drop_ins.cases import SHAPES, plain, structure
from tests.support import Calls
from tests.torch import scripts
from tests.torch.scripts import Augmented, Noisy, Stream, epochs, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ORDERS = {
    "sequential": lambda rows, g: {},
    "shuffle": lambda rows, g: {"shuffle": True},
    "random": lambda rows, g: {"sampler": data.RandomSampler(rows, generator=g)},
    "laps": lambda rows, g: {"sampler": data.RandomSampler(rows, num_samples=31, generator=g)},
    "replacement": lambda rows, g: {"sampler": data.RandomSampler(rows, True, 40, generator=g)},
    "subset": lambda rows, g: {"sampler": data.SubsetRandomSampler(range(0, len(rows), 2), g)},
    "weighted": lambda rows, g: {
        "sampler": data.WeightedRandomSampler(range(1, len(rows) + 1), 17, generator=g)
    },
    "distributed": lambda rows, g: {"sampler": data.DistributedSampler(rows, 3, 1)},
    "list": lambda rows, g: {"sampler": [2, 0, 1, 1, 3]},
    "array": lambda rows, g: {"sampler": np.array([2, 0, 1, 1, 3])},
    "draws at iter": lambda rows, g: {"sampler": scripts.DrawsAtIter(len(rows))},
    "draws lazily": lambda rows, g: {"sampler": scripts.DrawsLazily(len(rows))},
    "batches": lambda rows, g: {"batch_sampler": [[0, 1], [3], [2, 1, 0]]},
    "batch sampler": lambda rows, g: {
        "batch_sampler": data.BatchSampler(data.RandomSampler(rows, generator=g), 4, True)
    },
}


@dataclasses.dataclass
class Bundle:
    samples: list
    noise: np.ndarray


def bundle(samples):
    return Bundle(samples, np.random.rand(2))


def generated(loader_class, case):
    rng = random.Random(case)
    length, sample = rng.choice([4, 12, 23]), structure(rng, torch.from_numpy, [*SHAPES, (0,)])
    generator = rng.choice([None, torch.Generator().manual_seed(case)])
    if case % 5 == 0:
        dataset, options = Stream(length, sample, divides=rng.random() < 0.8), {}
    else:
        table = data.TensorDataset(torch.rand(length, 2), torch.arange(length))
        dataset = rng.choice(
            [
                *[Augmented(length, sample)] * 4,
                [sample(i) for i in range(length)],
                table,
                data.Subset(data.ConcatDataset([table, table]), range(1, length + 1)),
                np.arange(length).astype(rng.choice(["u1", "f4", "?"])),
            ]
        )
        options = rng.choice(list(ORDERS.values()))(dataset, generator)
    if "batch_sampler" not in options:
        options["batch_size"] = size = rng.choice([None, 1, 3, 4, 4, 50])
        options["drop_last"] = size is not None and rng.random() < 0.3
    if workers := rng.choice([0, 0, 1, 2, 3]):
        options["persistent_workers"] = rng.random() < 0.5
        options["prefetch_factor"] = rng.choice([None, 1, 3])
    if isinstance(dataset, (Augmented, Stream)):
        options["worker_init_fn"] = rng.choice([None, scripts.set_offset])
    options["collate_fn"] = rng.choice([None, None, None, bundle])
    loader = loader_class(dataset, num_workers=workers, generator=generator, **options)
    # How far a stream's workers have got when the loop leaves is a matter of timing.
    racy = isinstance(dataset, Stream) and loader.persistent_workers
    seen = epochs(loader, limit=None if racy else rng.choice([None, None, 2]))
    return seen, generator and plain(generator.get_state())


def both(script):
    results = []
    for loader_class in (data.DataLoader, DataLoader):
        seed_all()
        results.append(script(loader_class))
    return results


@pytest.mark.parametrize("case", range(120))
def test_a_generated_script_gets_torchs_batches_and_generator_states(case):
    theirs, ours = both(lambda loader_class: generated(loader_class, case))
    assert ours == theirs


@pytest.mark.parametrize("order", [name for name in ORDERS if name != "draws lazily"])
def test_auto_keeps_torchs_order(order):
    def script(loader_class):
        dataset = Noisy()
        workers = "auto" if loader_class is DataLoader else 1
        loader = loader_class(dataset, num_workers=workers, **ORDERS[order](dataset, None))
        return [[index.tolist() for index, _ in loader] for _ in range(2)], scripts.draws()

    theirs, ours = both(script)
    assert ours == theirs


@pytest.mark.parametrize("workers", [0, 2])
def test_loaders_that_run_side_by_side_draw_in_torchs_order(workers):
    def script(loader_class):
        pair = [loader_class(Augmented(), 4, True, num_workers=workers) for _ in range(2)]
        return plain([list(zip(*pair, pair[0], strict=True)), scripts.draws()])

    theirs, ours = both(script)
    assert ours == theirs


@pytest.mark.parametrize("dataset", [Augmented, Stream])
def test_spawned_workers_give_the_batches_of_forked_ones(dataset):
    def script(loader_class):
        context = "spawn" if loader_class is DataLoader else "fork"
        options = {"num_workers": 1, "multiprocessing_context": context}
        return epochs(loader_class(dataset(), 4, dataset is Augmented, **options))

    theirs, ours = both(script)
    assert ours == theirs


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_shuffled_and_divided_as_by_torch(workers):
    def script(loader_class):
        pipe = data.datapipes.iter.IterableWrapper(range(30)).shuffle().sharding_filter()
        return epochs(loader_class(pipe, 4, True, num_workers=workers))

    theirs, ours = both(script)
    assert ours == theirs


class InOneGo(Augmented):
    def __getitems__(self, indices):
        return {"indices": torch.tensor(indices), "draws": scripts.draws()}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (InOneGo(), {"collate_fn": dict}),
        ([torch.full((2,), i, dtype=torch.bfloat16) for i in range(5)], {}),
        ([torch.ones(2, dtype=torch.int32), torch.ones(2, dtype=torch.int32)], {}),
        ([{"a": 1}, {"a": 2, "extra": 3}], {}),
        ([(), ()], {}),
        ([range(2), range(1, 3)], {}),
        ([1, 2], {"collate_fn": np.array}),
        ([], {}),
    ],
)
def test_unusual_samples_collate_as_by_torch(dataset, options, workers):
    theirs, ours = both(lambda cls: epochs(cls(dataset, 2, num_workers=workers, **options), 1))
    assert ours == theirs


@pytest.mark.parametrize(
    "samples",
    [
        [np.zeros(2), np.zeros(3)],
        [torch.zeros(2), torch.zeros(3)],
        [(1, 2), (1,)],
        [{"a": 1}, {"b": 1}],
        [None, None],
        [np.array(["a"]), np.array(["b"])],
        [2**70, 1],
    ],
)
def test_samples_that_dont_collate_raise_torchs_error_and_are_named(samples):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        list(data.DataLoader(samples, 2))
    with pytest.raises(theirs.type, match=r"samples \[0, 1\]"):
        list(DataLoader(samples, 2))


def test_rules_added_to_torchs_collate_apply(monkeypatch):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, int, lambda batch, collate_fn_map: np.array(batch, "u1"))
    theirs, ours = both(lambda cls: epochs(cls([(1, 0.5), (2, 1.5)], 2)))
    assert ours == theirs


def test_a_tensor_dataset_keeps_its_gradients():
    weights = torch.ones(4, 2, requires_grad=True)
    for (batch,) in DataLoader(data.TensorDataset(weights), 2):
        batch.sum().backward()
    assert weights.grad.tolist() == [[1, 1]] * 4


LARGE = {
    "fresh": lambda store, i: store + i,
    "one of another dtype": lambda store, i: (store + i).to(
        torch.bfloat16 if i == 3 else store.dtype
    ),
    "channels last": lambda store, i: store.permute(2, 0, 1) + i,
    "changed later": lambda store, i: store.add_(i),
    "a view, changed later": lambda store, i: store[:].add_(i),
    "detached, changed later": lambda store, i: store.detach().add_(i),
    "through NumPy, changed later": lambda store, i: torch.from_numpy(store.numpy()).add_(i),
}


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("workers", [0, 1])
def test_large_tensors_collate_as_by_torch(workers, case):
    def batch(loader_class):
        store = torch.rand(128, 128, 3, generator=torch.Generator().manual_seed(0))
        dataset = Calls(5, lambda i: (LARGE[case](store, i), i))
        return next(iter(loader_class(dataset, 5, num_workers=workers)))

    ours, theirs = batch(DataLoader), batch(data.DataLoader)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_tensors_over_a_storage_that_the_dataset_keeps_are_collated_last():
    storage = torch.zeros(40_000).untyped_storage()
    dataset = Calls(4, lambda index: torch.empty(0).set_(storage).fill_(index))
    assert next(iter(DataLoader(dataset, 4)))[:, 0].tolist() == [3] * 4
