import functools
import pickle

import pytest
import torch
from torch.utils import data

import feedline
from feedline.datasets import TableDataset
from feedline.torch import DataLoader, adopt
from tests.datasets.tables.files import Runs, ids
from tests.drop_ins.cases import run_offline
from tests.support import lists


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_two_ranks_are_fed_by_feedline_as_by_torch_and_resume(trainer, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 2]
    printed = run_offline(*launcher, "-m", "tests.torch.jobs", trainer, tmp_path)
    assert printed.count("passed") == 2


def batches_of_fit(make_loader, **options):
    """What three epochs under Lightning train on."""
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return make_loader()

        def training_step(self, batch):
            seen.append(batch["id"].tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    trainer = lightning.Trainer(max_epochs=3, **dict.fromkeys(quiet, False), **options)
    trainer.fit(Model())
    return seen


def seeded(cls, dataset):
    return cls(dataset, batch_size=4, shuffle=True, seed=1, num_workers=0, framework="torch")


ROWS = {"indexed": [{"id": i} for i in range(12)], "table": TableDataset(Runs([5, 7]))}


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("reload_every", [0, 1, 2])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("cls", [DataLoader, feedline.DataLoader], ids=["drop-in", "native"])
def test_lightning_gets_the_epochs_of_a_plain_loop_however_it_reloads(cls, rows, reload_every):
    plain, options = seeded(cls, ROWS[rows]), {"reload_dataloaders_every_n_epochs": reload_every}
    expected = [batch for _ in range(8) for batch in ids(plain)]
    assert batches_of_fit(lambda: seeded(cls, ROWS[rows]), **options) == expected[:9]
    (same := seeded(cls, ROWS[rows])).set_epoch(2)
    assert batches_of_fit(lambda: same, **options) + batches_of_fit(lambda: same) == expected[6:]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_reloaded_drop_in_follows_lightnings_epoch_when_workers_are_seeded(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")  # Lightning then assigns a worker_init_fn.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    make = functools.partial(seeded, DataLoader, ROWS["table"])
    assert batches_of_fit(make, reload_dataloaders_every_n_epochs=1) == batches_of_fit(make)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_can_limit_any_loader_to_the_batches_that_it_overfits():
    fit = functools.partial(batches_of_fit, overfit_batches=1)
    assert fit(lambda: seeded(DataLoader, ROWS["table"])) == [[0, 1, 2, 3]] * 3
    assert fit(lambda: feedline.DataLoader(ROWS["table"], 4)) == [[0, 1, 2, 3]] * 3


class ShuffledByEpoch(data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(8, generator=torch.Generator().manual_seed(self.epoch)))


@pytest.fixture
def accelerator():
    import accelerate

    config = accelerate.DataLoaderConfiguration(dispatch_batches=False, use_seedable_sampler=True)
    yield adopt(accelerate.Accelerator(cpu=True, dataloader_config=config))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.filterwarnings("ignore:The stream has no full state_dict")
@pytest.mark.parametrize("delivered", [1, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_an_adopted_loader_resumes_in_the_epoch_that_it_had_reached(accelerator, stream, delivered):
    pair = [DataLoader(ShuffledByEpoch() if stream else range(8), 2, not stream) for _ in range(2)]
    loader, resumed = accelerator.prepare(*pair)
    seen, states = [], []
    for _ in range(4):
        for batch in loader:
            seen.append(batch.tolist())
            states.append(loader.state_dict())
    resumed.load_state_dict(states[4 + delivered - 1])
    rest = [batch.tolist() for _ in range(2) for batch in resumed]
    assert len(rest) > 4
    assert rest == seen[4 + delivered :][: len(rest)]


@pytest.mark.parametrize("is_prepared", [False, True])
def test_accelerates_copies_keep_the_seed_the_epoch_and_the_skip(accelerator, is_prepared):
    loader = DataLoader(range(12), 4, True, steps_per_epoch=3)
    loader.set_epoch(2)
    expected = [lists(loader), lists(loader)]
    loader.set_epoch(2)
    loader = accelerator.prepare(loader) if is_prepared else loader
    skipping = accelerator.skip_first_batches(loader, 1)
    assert [lists(loader), lists(skipping)] == [expected[0], expected[0][1:]]
    skipping.set_epoch(3)
    assert lists(skipping) == expected[1][1:]


def test_a_checkpoint_that_was_loaded_before_prepare_is_kept_or_warned_of(accelerator):
    def resumed(**options):
        loader, other = (DataLoader(range(12), 4, **options) for _ in range(2))
        next(iter(other))
        loader.load_state_dict(other.state_dict())
        return accelerator.prepare(loader)

    assert lists(resumed(seed=0)) == [[4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.warns(UserWarning, match=r"load_state_dict\(\) on the loader that accelerator"):
        resumed()


@pytest.mark.filterwarnings("ignore:.*replaced by torch's own")
@pytest.mark.parametrize("options", [{}, {"seed": 0}], ids=["torch's rules", "feedline's"])
def test_the_next_epoch_is_whole_after_a_script_has_left_the_resumed_one(accelerator, options):
    import accelerate

    loader, resumed = accelerator.prepare(*(DataLoader(range(8), 2, **options) for _ in range(2)))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(1)
    assert len(lists(resumed)) == 4

    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match=r"call accelerator.skip_first_batches\(\)"):
        rest = accelerate.skip_first_batches(resumed, 1)
    assert [len(lists(rest)), len(lists(resumed))] == [3, 4]


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_shard_is_an_error_if_accelerate_dispatches_the_batches(accelerator):
    accelerator.dataloader_config.dispatch_batches = None  # accelerate's default
    with pytest.raises(ValueError, match=r"shard= would leave out.*dispatch_batches=False"):
        accelerator.prepare(DataLoader(Counting(), 2, shard=(0, 2)))
    accelerator.dataloader_config.dispatch_batches = False
    assert lists(accelerator.prepare(DataLoader(Counting(), 2, shard=(0, 2)))) == [[0, 2], [4, 6]]


def test_a_collate_function_of_torchs_loader_gets_a_tables_rows():
    loader = adopt(data.DataLoader(TableDataset(Runs([3])), 2, collate_fn=list))
    assert list(loader) == [[{"id": 0}, {"id": 1}], [{"id": 2}]]


def test_an_adopted_accelerator_pickles(accelerator):
    accelerator.prepare(DataLoader(range(4)))
    loader = pickle.loads(pickle.dumps(accelerator)).prepare(data.DataLoader(range(4)))
    assert type(loader.base_dataloader) is DataLoader


def test_adopting_torchs_loader_gives_ours_with_the_same_options():
    loader = adopt(data.DataLoader(range(5), 2, drop_last=True), num_workers="auto")
    assert type(loader) is DataLoader
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_someone_elses_subclass_is_left_in_use_with_a_warning():
    loader = type("Theirs", (data.DataLoader,), {})(range(5))
    with pytest.warns(UserWarning, match="can't replace a Theirs"):
        assert adopt(loader) is loader


def test_adopt_names_what_it_takes():
    with pytest.raises(TypeError, match="Accelerator, a Trainer or a DataLoader, not a list"):
        adopt([])
