"""The loops that people train with, as `check_every_step` takes them.

Each runs two epochs and a third, from the start or from one of its own checkpoints. It returns the
batches, and for each checkpoint the number of batches before it.
"""

import json
import logging

import torch

from feedline.torch import adopt
from tests.resume.checks import EPOCHS, plain


def plain_loop(build, folder, checkpoint):
    seen, checkpoints = [], []
    with build() as loader:
        if checkpoint is not None:
            loader.load_state_dict(json.loads(checkpoint))
        for epoch in range(loader.epoch, EPOCHS):
            for sampler in (loader.sampler, loader.batch_sampler):
                if type(sampler).__name__.startswith("Distributed"):
                    sampler.set_epoch(epoch)
            for batch in loader:
                seen.append(plain(batch))
                checkpoints.append((len(seen), json.dumps(loader.state_dict())))
            checkpoints.append((len(seen), json.dumps(loader.state_dict())))
    return seen, checkpoints


def under_lightning(build, folder, checkpoint, **options):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(plain(batch))
            return self.weight * 2

        def validation_step(self, batch):
            pass

        def train_dataloader(self):
            return loader

        def val_dataloader(self):
            return [0]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saver, keep = lightning.pytorch.callbacks.ModelCheckpoint, {"save_top_k": -1}
    savers = [
        saver(folder, "step {step}", every_n_train_steps=1, **keep),
        saver(folder, "epoch {step}", **keep),
    ]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        enable_checkpointing=checkpoint is None,
        callbacks=None if checkpoint else savers,
        limit_val_batches=int("val_check_interval" in options),
        **quiet,
        **options,
    )
    with build() as loader:
        trainer.fit(Model(), ckpt_path=checkpoint)
    return seen, sorted((int(path.stem.split("=")[1]), path) for path in folder.glob("*.ckpt"))


def under_accelerate(build, folder, checkpoint):
    """As accelerate's own example does, this skips batches after `load_state`."""
    import accelerate

    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = adopt(accelerate.Accelerator(cpu=True, dataloader_config=config))
    loader, seen, checkpoints = accelerator.prepare(build()), [], []
    first, skipped = 0, 0
    try:
        if checkpoint is not None:
            path, first, skipped = checkpoint
            accelerator.load_state(path)
        for epoch in range(first, EPOCHS):
            active = accelerator.skip_first_batches(loader, skipped) if skipped else loader
            for step, batch in enumerate(active, skipped + 1):
                seen.append(plain(batch))
                if checkpoint is None:
                    accelerator.save_state(path := folder / str(len(seen)))
                    is_last = active.end_of_dataloader
                    checkpoints.append((len(seen), (path, epoch + is_last, step * (not is_last))))
            skipped = 0
    finally:
        loader.close()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
    return seen, checkpoints


def under_hugging_face(dataset, folder, checkpoint):
    """Here the first argument makes a dataset, since the Trainer builds the loader."""
    import accelerate
    import transformers

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, id, draw=None):
            seen.append(plain([id, draw]))
            return {"loss": self.weight.sum()}

    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=4,
        save_strategy="no" if checkpoint else "steps",
        save_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset())
    try:
        adopt(trainer, num_workers="auto").train(checkpoint and str(checkpoint))
        assert trainer.get_train_dataloader().report().samples_per_second > 0
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    paths = folder.glob("checkpoint-*")
    return seen, sorted((int(path.name.split("-")[1]), path) for path in paths)
