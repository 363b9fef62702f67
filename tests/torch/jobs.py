"""Real trainers, run as a script on each rank. It fails unless feedline feeds them like torch."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import data

import feedline
import feedline.torch
from feedline.datasets import MappedDataset, TableDataset
from tests.datasets.tables.files import Runs
from tests.torch.scripts import seed_all


class Rows(data.Dataset):
    """A sample holds its index, a draw, and whether a worker of feedline's loaded it."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        ours = feedline.get_worker_info() is not None
        return {"x": torch.tensor([index, torch.rand(()), ours])}


class RowStream(data.IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(24))


def as_row(sample):
    return Rows()[int(sample["id"])]


def row_table():
    return MappedDataset(TableDataset(Runs([6, 6, 6, 6])), as_row)


def natively(dataset, count, **options):
    """This rank's batches of so many epochs, as `feedline.DataLoader` gives them."""
    options = {"seed": 3, "shard": "auto", "num_workers": 1, "framework": "torch", **options}
    loader = feedline.DataLoader(dataset(), 4, True, **options)
    return [batch["x"].tolist() for _ in range(count) for batch in loader]


def indices(batches):
    return [[row[0] for row in batch] for batch in batches]


def assert_fed_alike(ours, theirs, columns=2):
    assert [[row[:columns] for row in b] for b in ours] == [
        [row[:columns] for row in b] for b in theirs
    ]
    assert {row[2] for batch in ours for row in batch} == {1}, "torch's loader was in use"


def lightning_job(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.layer, self.make, self.seen = torch.nn.Linear(3, 1), make, []

        def train_dataloader(self):
            return self.make()

        def training_step(self, batch):
            self.seen.append(batch["x"].tolist())
            return self.layer(batch["x"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(make, save=None, resume=None, in_hook=True, **limits):
        lightning.seed_everything(0, workers=True, verbose=False)
        where = {"dirpath": folder / str(save), "save_top_k": -1}
        savers = [
            lightning.pytorch.callbacks.ModelCheckpoint(
                **where, filename="{step}", every_n_train_steps=1
            ),
            lightning.pytorch.callbacks.ModelCheckpoint(**where, filename="{epoch}"),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=3,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=save is not None,
            callbacks=savers if save else None,
            **limits,
        )
        model = Model(make)
        trainer.fit(model, None if in_hook else make(), ckpt_path=resume and folder / resume)
        trainer.strategy.barrier()
        return model.seen

    def loader(cls=feedline.torch.DataLoader, dataset=Rows, size=4, **options):
        # Lightning can't rebuild any loader that was given `shuffle` by position in a hook.
        options = {"shuffle": dataset is Rows, "num_workers": 1, **options}
        return lambda: cls(dataset(), size, **options)

    for options, limit in [({}, None), ({"persistent_workers": True}, 2)]:
        theirs = fit(loader(data.DataLoader, **options), limit_train_batches=limit)
        ours = fit(loader(**options), f"limit {limit}", limit_train_batches=limit)
        assert_fed_alike(ours, theirs)
        steps = limit or 3
        for name, done in [("step=1", 1), (f"step={steps}", steps), ("epoch=1", 2 * steps)]:
            path = f"limit {limit}/{name}.ckpt"
            resumed = fit(loader(**options), resume=path, limit_train_batches=limit)
            assert indices(resumed) == indices(ours)[done:], path

    theirs = fit(loader(data.DataLoader))
    for in_hook in (True, False):
        tuned = fit(loader(num_workers="auto"), f"auto {in_hook}", in_hook=in_hook)
        assert_fed_alike(tuned, theirs, columns=1)
    assert fit(loader(num_workers="auto"), resume="auto True/step=4.ckpt") == tuned[4:]

    rest = indices(fit(loader(size=2), resume="limit None/step=1.ckpt"))
    assert [key for batch in rest for key in batch] == [
        key for batch in indices(theirs)[1:] for key in batch
    ]
    streamed = fit(loader(dataset=RowStream), "stream")
    assert_fed_alike(streamed, fit(loader(data.DataLoader, RowStream)))
    assert len(fit(loader(dataset=RowStream), resume="stream/epoch=1.ckpt")) == 6
    resumed = fit(loader(dataset=RowStream), resume="stream/step=2.ckpt")
    assert indices(resumed) == indices(streamed)[2:]

    # Lightning adds a DistributedSampler, and the loader's own options have to survive that.
    for dataset, options in [(Rows, {}), (Rows, {"shard": "auto"}), (row_table, {})]:
        make = loader(dataset=dataset, shuffle=True, seed=3, **options)
        name = f"seeded {dataset.__name__} {len(options)}"
        assert fit(make, name) == (expected := natively(dataset, 3))
        assert fit(make, resume=f"{name}/step=4.ckpt") == expected[4:]

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()

    def through_fabric(cls):
        seed_all()
        return [batch["x"].tolist() for batch in fabric.setup_dataloaders(loader(cls)())]

    assert_fed_alike(through_fabric(feedline.torch.DataLoader), through_fabric(data.DataLoader))

    # Fabric's wrapper hides the loader's state, so the guide says to do without it.
    assert not hasattr(fabric.setup_dataloaders(loader()()), "state_dict")
    make = loader(shard="auto", device=fabric.device)
    stopped, resumed = make(), make()
    next(iter(stopped))
    fabric.save(folder / "fabric.ckpt", {"loader": stopped})
    fabric.load(folder / "fabric.ckpt", {"loader": resumed})
    assert [batch["x"].tolist() for batch in resumed] == natively(Rows, 1, seed=0)[1:]
    stopped.close()


def accelerate_job(folder):
    from accelerate import Accelerator

    def run(accelerator, cls, dataset, then=lambda loader: loader, **options):
        seed_all()
        loader = cls(dataset(), 4, dataset is Rows, **{"num_workers": 1, **options})
        loader = then(accelerator.prepare(loader))
        return [batch["x"].tolist() for _ in range(2) for batch in loader]

    stock, adopted = Accelerator(cpu=True), feedline.torch.adopt(Accelerator(cpu=True))
    assert stock.num_processes == 2
    for dataset in (Rows, RowStream):
        theirs = run(stock, data.DataLoader, dataset)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "accelerate is replacing")
            assert_fed_alike(run(adopted, feedline.torch.DataLoader, dataset), theirs)
        tuned = run(adopted, feedline.torch.DataLoader, dataset, num_workers="auto")
        assert_fed_alike(tuned, theirs, columns=1)
    with pytest.warns(UserWarning, match=r"adopt\(accelerator\)"):
        stock.prepare(feedline.torch.DataLoader(Rows()))

    def skip(loader):
        return stock.skip_first_batches(loader, 1)

    assert_fed_alike(
        run(adopted, data.DataLoader, Rows, lambda loader: feedline.torch.adopt(skip(loader))),
        run(stock, data.DataLoader, Rows, skip),
    )

    for dataset in (Rows, RowStream):
        pair = [feedline.torch.DataLoader(dataset(), 4, dataset is Rows) for _ in range(2)]
        loader, resumed = adopted.prepare(*pair)
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        rest = [indices(batch["x"].tolist() for batch in each) for each in (batches, resumed)]
        assert rest[0] == rest[1] != []

    for dataset, options in [(Rows, {}), (Rows, {"shard": "auto"}), (row_table, {})]:
        ours = feedline.torch.DataLoader(dataset(), 4, True, num_workers=1, seed=3, **options)
        loader, expected = adopted.prepare(ours), natively(dataset, 2)
        assert [batch["x"].tolist() for _ in range(2) for batch in loader] == expected
        loader.set_epoch(1)
        skipping = adopted.skip_first_batches(loader, 1)
        assert [batch["x"].tolist() for batch in skipping] == expected[4:]

    for length in (17, 21, 23):  # The last step is padded, and accelerate has to drop just that.
        loader = adopted.prepare(feedline.torch.DataLoader(range(length), 4, True, seed=3))
        gathered = torch.cat([adopted.gather_for_metrics(batch) for batch in loader])
        assert sorted(gathered.tolist()) == list(range(length))


def transformers_job(folder):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            self.seen.append(x.tolist())
            return {"loss": super().forward(x).mean()}

    def train(name, adopt=None, resume=None, dataset=Rows):
        seed_all()
        model = Model(3, 1)
        model.seen = []
        arguments = transformers.TrainingArguments(
            str(folder / name),
            use_cpu=True,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            dataloader_num_workers=1,
            save_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, None, dataset(), eval_dataset=dataset())
        if adopt is not None:
            feedline.torch.adopt(trainer, **adopt)
        trainer.train(resume and str(folder / resume))
        trainer.evaluate()
        return model.seen

    theirs = train("theirs")
    assert_fed_alike(train("ours", {}), theirs)
    assert_fed_alike(train("tuned", {"num_workers": "auto"}), theirs, columns=1)
    assert_fed_alike(train("resumed", {}, "ours/checkpoint-1"), theirs[1:], columns=1)

    table = indices(train("table", {}, dataset=row_table))
    assert table[:3] != table[3:6]
    torch.distributed.all_gather_object(both := [None, None], table)
    for steps in (slice(0, 3), slice(3, 6), slice(6, 9)):  # two epochs, and the evaluation
        assert sorted(i for rank in both for batch in rank[steps] for i in batch) == [*range(24)]
    assert indices(train("table resumed", {}, "table/checkpoint-4", row_table)) == table[4:]


if __name__ == "__main__":
    globals()[f"{sys.argv[1]}_job"](Path(sys.argv[2]))
    print("passed")
