"""The same seeded script through Paddle's loader and ours."""

import random

import numpy as np
import paddle
import pytest
from paddle import io

from feedline.paddle import DataLoader
from tests.drop_ins.cases import plain, seed_python_and_numpy, structure


def draws():
    return [random.random(), np.random.rand(), paddle.rand([]).item()]


def worker():
    info = io.get_worker_info()
    return [-1, 0, 0] if info is None else [info.id, info.num_workers, info.seed]


class Augmented(io.Dataset):
    def __init__(self, length=23, sample=int):
        self.length, self.sample, self.offset = length, sample, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index), np.array(draws()), worker(), self.offset


class Stream(io.IterableDataset):
    def __init__(self, length=23, sample=int):
        self.rows = Augmented(length, sample)

    def __iter__(self):
        number, count, _ = worker()
        return (self.rows[i] for i in range(len(self.rows)) if not count or i % count == number)


def set_offset(number):
    io.get_worker_info().dataset.offset = number + random.randrange(100)


def as_it_comes(samples):
    return {"samples": samples, "noise": (np.random.rand(2), "text", 3)}


def batches_of(sampler):
    return {"batch_sampler": io.BatchSampler(sampler=sampler, batch_size=4)}


ORDERS = {
    "sequential": lambda rows: {"batch_size": 4},
    "unbatched": lambda rows: {"batch_size": None},
    "shuffle": lambda rows: {"batch_size": 5, "shuffle": True},
    "drop last": lambda rows: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "replacement": lambda rows: batches_of(io.RandomSampler(rows, True, 30)),
    "subset": lambda rows: batches_of(io.SubsetRandomSampler([3, 1, 2])),
    "weighted": lambda rows: batches_of(io.WeightedRandomSampler(np.arange(1, len(rows)), 9)),
    "distributed": lambda rows: {"batch_sampler": io.DistributedBatchSampler(rows, 2, 3, 1, True)},
    "lists": lambda rows: {"batch_sampler": [[0, 1], [3], [2, 1, 0]]},
}


def generated(loader_class, case):
    rng = random.Random(case)
    length, workers = rng.choice([4, 12, 23]), rng.choice([0, 0, 1, 2, 3])
    # Paddle's own workers crash on some samples that hold tensors.
    sample = structure(rng, np.asarray if workers else paddle.to_tensor)
    if case % 5 == 0:
        dataset = Stream(length, sample)
        options = {"batch_size": rng.choice([1, 3, 4]), "drop_last": rng.random() < 0.3}
    else:
        dataset = Augmented(length, sample)
        options = rng.choice(list(ORDERS.values()))(dataset)
        options["persistent_workers"] = case % 8 == 1  # Paddle sleeps 0.5 s between their epochs.
        options["worker_init_fn"] = rng.choice([None, set_offset])
    loader = loader_class(
        dataset,
        num_workers=workers,
        collate_fn=rng.choice([None, None, as_it_comes]),
        use_buffer_reader=rng.random() < 0.7,
        prefetch_factor=rng.choice([1, 2, 2, 3]),
        **options,
    )
    return [(plain(list(loader())), draws()) for _ in range(2)]


def both(script):
    results = []
    for loader_class in (io.DataLoader, DataLoader):
        seed_python_and_numpy(0)
        paddle.seed(0)
        results.append(script(loader_class))
    return results


@pytest.mark.parametrize("case", range(50))
def test_a_generated_script_gets_paddles_batches_and_generator_states(case):
    theirs, ours = both(lambda loader_class: generated(loader_class, case))
    assert ours == theirs


@pytest.mark.parametrize("order", ORDERS)
def test_auto_keeps_paddles_order(order):
    def script(loader_class):
        dataset, workers = Augmented(), "auto" if loader_class is DataLoader else 1
        loader = loader_class(dataset, num_workers=workers, **ORDERS[order](dataset))
        return [plain([batch[0] for batch in loader]) for _ in range(2)], draws()

    theirs, ours = both(script)
    assert ours == theirs


@pytest.mark.parametrize("case", range(6))
@pytest.mark.parametrize("collate_fn", [None, list])
def test_tensors_come_through_workers_as_they_do_without(case, collate_fn):
    sample = structure(random.Random(case), paddle.to_tensor)
    rows = [(sample(i), paddle.to_tensor(i)) for i in range(5)]
    options = {"batch_size": 2, "collate_fn": collate_fn}
    theirs = plain(list(io.DataLoader(rows, **options)))
    assert plain(list(DataLoader(rows, num_workers=1, **options))) == theirs


@pytest.mark.parametrize("size", [None, 2])
def test_a_datasets_tensors_arrive_detached(size):
    def script(loader_class):
        rows = [paddle.to_tensor([1.0], stop_gradient=False) for _ in range(2)]
        batches = list(loader_class(rows, batch_size=size))
        return plain(batches), batches[0] is rows[0]

    theirs, ours = both(script)
    assert ours == theirs


def test_a_streams_batch_size_can_change_between_epochs():
    def script(loader_class):
        loader = loader_class(Stream(7), batch_size=3)
        sizes = [len(batch[0]) for batch in loader]
        loader.batch_sampler.batch_size = 4
        return sizes + [len(batch[0]) for batch in loader]

    assert both(script) == [[3, 3, 1, 4, 3]] * 2


class Labelled(io.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.full(3, index, "f4"), np.array([index % 2])


class ShowsMode(Labelled):
    """Paddle's transforms compute in dynamic mode, and build a graph in the other."""

    def __getitem__(self, index):
        return np.full(3, index, "f4"), np.array([paddle.in_dynamic_mode()], "i8")


@pytest.fixture
def static_inputs():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            yield [paddle.static.data("x", [None, 3]), paddle.static.data("y", [None, 1], "int64")]
    finally:
        paddle.disable_static()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("places", [1, 2])
@pytest.mark.parametrize("return_list", [True, False])
def test_the_static_graph_gets_paddles_steps(static_inputs, return_list, places, workers):
    def script(loader_class):
        where = paddle.static.cpu_places(places)
        options = {"batch_size": 4, "shuffle": True, "num_workers": workers}
        steps = list(loader_class(ShowsMode(), static_inputs, where, return_list, **options))
        if not return_list:  # Paddle's dicts come in no particular order.
            steps = [[dict(sorted(feed.items())) for feed in step] for step in steps]
        return plain(steps)

    theirs, ours = both(script)
    assert ours == theirs
    assert len(ours[1]) == 5 // places


@pytest.mark.parametrize("workers", [0, "auto"])
def test_the_executor_takes_the_steps(static_inputs, workers):
    total, executor = static_inputs[0].sum(), paddle.static.Executor()
    loader = DataLoader(Labelled(), static_inputs, None, False, batch_size=10, num_workers=workers)
    assert [executor.run(feed=step, fetch_list=[total])[0] for step in loader()] == [135, 435]


def test_a_feed_list_that_doesnt_fit_is_named(static_inputs):
    with pytest.raises(ValueError, match=r"2 arrays, but feed_list names \['x'\]"):
        list(DataLoader(Labelled(), static_inputs[:1], return_list=False))


@pytest.mark.parametrize("workers", [0, 2])
def test_model_fit_learns_the_same_weights(workers):
    def script(loader_class):
        model = paddle.Model(network := paddle.nn.Linear(3, 2))
        optimizer = paddle.optimizer.SGD(0.01, network.parameters())
        model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        train = loader_class(Labelled(), batch_size=4, shuffle=True, num_workers=workers)
        model.fit(train, loader_class(Labelled(), batch_size=8), epochs=2, verbose=0)
        return plain(network.weight.numpy())

    theirs, ours = both(script)
    assert ours == theirs
