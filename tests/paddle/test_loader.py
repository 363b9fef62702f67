import inspect
import json

import numpy as np
import paddle
import pytest
from paddle import io

from feedline.paddle import DataLoader
from tests.drop_ins.cases import plain, run_offline
from tests.paddle.test_differential import ORDERS, Augmented, Labelled, Stream


def test_the_signature_is_paddles_plus_our_keywords():
    def describe(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    ours, theirs = describe(DataLoader), describe(io.DataLoader)
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("pinned", [None, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_attributes_and_lengths_are_paddles(workers, pinned, monkeypatch):
    monkeypatch.setattr(io.reader, "USE_PINNED_MEMORY", pinned)
    options = {"batch_sampler": [[0], [1]], "num_workers": workers, "reader_buffer_size": 5}
    theirs, ours = io.DataLoader(range(3), **options), DataLoader(range(3), **options)
    assert all(str(vars(ours)[name]) == str(value) for name, value in vars(theirs).items())
    assert len(ours) == len(iter(ours)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 0},
        {"batch_size": 0},
        {"batch_sampler": [[0]], "shuffle": True},
        {"dataset": Stream(), "shuffle": True},
    ],
)
def test_bad_arguments_raise_what_paddle_raises(options):
    options = {"dataset": range(4), **options}
    with pytest.raises((ValueError, AssertionError)) as theirs:
        io.DataLoader(**options)
    with pytest.raises(theirs.type, match=str(theirs.value)):
        DataLoader(**options)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"collate_fn": lambda rows: rows[0]}])
def test_changing_a_batch_leaves_the_dataset_alone(options):
    rows = [np.ones(3, "f4")]
    next(iter(DataLoader(rows, **options))).scale_(5)
    assert rows[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_are_never_overwritten(workers):
    rows = [np.full(40_000, i, "f4") for i in range(40)]
    kept = list(DataLoader(rows, num_workers=workers, use_shared_memory=False))
    assert [np.unique(batch.numpy()).tolist() for batch in kept] == [[i] for i in range(40)]


def test_persistent_workers_keep_a_streams_last_short_batch():
    loader = DataLoader(Stream(7), batch_size=4, num_workers=1, persistent_workers=True)
    assert [[len(batch[0]) for batch in loader] for _ in range(2)] == [[4, 3], [4, 3]]


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("order", ["shuffle", "distributed", "weighted", "subset"])
def test_a_checkpoint_resumes(order, workers):
    rows = Labelled()
    loader, resumed = (DataLoader(rows, num_workers=workers, **ORDERS[order](rows)) for _ in "ab")
    list(loader)
    next(batches := iter(loader))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain(list(resumed)) == plain(list(batches))
    if order == "distributed":
        assert plain(list(resumed)) == plain(list(loader))


class Counted(Augmented):
    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(".")
        return index


@pytest.fixture
def autotune(monkeypatch):
    for name in ("USE_AUTOTUNE", "TUNING_STEPS"):
        monkeypatch.setattr(io.reader, name, getattr(io.reader, name))
    paddle.incubate.autotune.set_config({"dataloader": {"enable": True, "tuning_steps": 4}})


def test_set_config_turns_on_our_tuner_and_not_paddles(autotune, tmp_path):
    dataset = Counted(40)
    dataset.log = tmp_path / "reads"
    loader = DataLoader(dataset, batch_size=4, num_workers=2)
    assert io.reader.USE_AUTOTUNE
    assert not dataset.log.exists()
    assert np.concatenate([batch.numpy() for batch in loader]).tolist() == list(range(40))
    assert len(dataset.log.read_text()) > 40
    assert "timed on a subset" in " ".join(str(loader.report()).split())


def test_set_config_leaves_a_streams_worker_count_alone(autotune):
    loader = DataLoader(Stream(), batch_size=4, num_workers=3)
    assert {int(batch[2][1][0]) for batch in loader} == {3}
    assert loader.report().num_workers == 3


def test_paddles_profiler_sees_the_reading_time():
    profiler = paddle.profiler.Profiler(timer_only=True)
    profiler.start()
    for _ in DataLoader(Labelled()):
        profiler.step()
    info = profiler.step_info()
    profiler.stop()
    assert "reader_cost" in info


def test_auto_data_parallel_divides_each_batch_over_the_ranks(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", "127.0.0.1:6170,127.0.0.1:6171")
    first_epochs = []
    for rank in range(2):
        monkeypatch.setenv("PADDLE_TRAINER_ID", str(rank))
        fixed, tuned, theirs = json.loads(
            run_offline("-m", "tests.paddle.auto_dp").splitlines()[-1]
        )
        assert fixed == tuned == theirs
        first_epochs += fixed[0]
    assert [len(batch) for batch in first_epochs] == [4, 4, 2] * 2
    assert sorted(index for batch in first_epochs for index in batch) == list(range(20))


def test_a_batch_size_in_torchs_position_is_refused():
    with pytest.raises(TypeError, match="batch_size by name"):
        DataLoader(range(8), 4)
