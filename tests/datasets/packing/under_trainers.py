"""Packed rows under transformers and Lightning: on two ranks, and then in a process that is alone.

The ranks are forked, so that the libraries are imported only once.
"""

import multiprocessing
import os
import re
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from transformers import LlamaForCausalLM, Trainer

import feedline.torch
from feedline.datasets import PackedDataset
from tests.datasets.packing.corpus import EOS, documents, epochs, loader
from tests.support import ROOT

PACKED = PackedDataset(documents(90), 16, split=False, eos=EOS)
OPTIONS = {"shuffle": True, "seed": 3, "steps_per_epoch": 3}


def from_the_guide(name):
    """The class of this name that the guide tells its reader to copy."""
    guide = (ROOT / "docs" / "language-models.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```text\n(.*?)```", guide, re.DOTALL)
    exec(next(block for block in blocks if f"class {name}(" in block), names := {})
    return names[name]


def natively(count, **options):
    return [batch["input_ids"].tolist() for batch in epochs(loader(PACKED, **options), count)]


def a_row_has_the_loss_of_its_documents_taken_one_by_one():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,  # With smaller weights, context would hardly affect the loss.
        use_cache=False,
    )
    model, docs = LlamaForCausalLM(config).eval(), documents(12, longest=14)
    alone = [torch.tensor([[*doc, EOS]]) for doc in docs]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    expected = pytest.approx(total.item() / sum(map(len, docs)), rel=1e-5)
    (batch,) = loader(PackedDataset(docs, 32, split=False, eos=EOS), 8, framework="torch")
    assert model(**batch).loss.item() == expected
    assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != expected


def train(folder, resume=None, follows_guide=True, **arguments):
    """The batches that Hugging Face's Trainer trains on."""

    class Model(torch.nn.Linear):
        def forward(self, input_ids, position_ids, labels):
            seen.append(input_ids.tolist())
            return {"loss": self.weight.sum() + self.bias.sum()}

    seen = []
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        seed=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=2,
        ignore_data_skip=follows_guide,
        report_to="none",
        disable_tqdm=True,
        **{"max_steps": 4, **arguments},
    )
    kind = from_the_guide("PackedTrainer") if follows_guide else Trainer
    callbacks = [from_the_guide("SaveLoader")()] if follows_guide else []
    trainer = kind(Model(1, 1), arguments, train_dataset=PACKED, callbacks=callbacks)
    feedline.torch.adopt(trainer, num_workers="auto").train(resume and str(folder / resume))
    return seen


def fit(folder, batches, devices, resume=None, callbacks=()):
    """The batches that Lightning trains on in three epochs. A new run saves after every step."""

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch["input_ids"].tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    seen = []
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=0 if resume else 1
    )
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=3, callbacks=[saver, *callbacks], **quiet
    )
    trainer.fit(Model(), batches, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return seen


def lightning_gets_the_loaders_batches_and_resumes(folder, make, options, shard, callbacks=()):
    expected = natively(3, batch_size=16, **{**options, "shard": shard, "framework": "numpy"})
    assert fit(folder, make(PACKED, 16, **options), shard[1], None, callbacks) == expected
    for step in (len(expected) // 3, len(expected) // 3 + 1):
        assert fit(folder, make(PACKED, 16, **options), shard[1], step) == expected[step:], step


def on_a_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    shard, resumes = (rank, 2), lightning_gets_the_loaders_batches_and_resumes
    native = {**OPTIONS, "framework": "torch", "shard": "auto"}
    with warnings.catch_warnings():  # Without the guide's callback, only the first state is saved.
        warnings.filterwarnings("ignore", "To find where it is")
        resumes(folder / "native", feedline.DataLoader, native, shard)
    saving = [from_the_guide("SaveEveryRank")()]
    resumes(folder / "drop-in", feedline.torch.DataLoader, OPTIONS, shard, saving)

    expected = natively(4, shard=shard, **OPTIONS)
    assert train(folder / "guide") == expected[:8]
    torch.distributed.barrier()
    assert train(folder / "guide", "checkpoint-4", max_steps=6) == expected[8:]
    with pytest.raises(ValueError, match="needs steps_per_epoch"):
        train(folder / "plain", follows_guide=False)


def one_rank_goes_on_from_the_checkpoints_of_two(folder):
    def after(steps, batch_size, count):
        ranks = [loader(PACKED, batch_size, shard=(rank, 2), **OPTIONS) for rank in range(2)]
        for rank in ranks:
            epochs(rank, steps // 3)
        alone = loader(PACKED, batch_size, **OPTIONS)
        alone.load_state_dict([rank.state_dict() for rank in ranks])
        return [batch["input_ids"].tolist() for batch in epochs(alone, count)]

    resumed = feedline.torch.DataLoader(PACKED, 16, **OPTIONS)
    assert fit(folder / "drop-in", resumed, 1, resume=3) == after(3, 16, 2)
    assert train(folder / "guide", "checkpoint-6", max_steps=9) == after(12, 2, 2)


def alone(folder):
    a_row_has_the_loss_of_its_documents_taken_one_by_one()
    one_rank_goes_on_from_the_checkpoints_of_two(folder)
    whole_passes = {**OPTIONS, "steps_per_epoch": None}
    lightning_gets_the_loaders_batches_and_resumes(
        folder / "whole", feedline.torch.DataLoader, whole_passes, (0, 1)
    )
    assert train(folder / "plain", follows_guide=False) == natively(1)[:8]
    assert train(folder / "plain", "checkpoint-2", follows_guide=False) == natively(1)[4:8]


if __name__ == "__main__":
    warnings.filterwarnings("error", "The loader starts its epoch afresh|To find where it is")
    scratch, forking = Path(sys.argv[1]), multiprocessing.get_context("fork")
    processes = [forking.Process(target=on_a_rank, args=(rank, scratch)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    alone(scratch)
    print("passed")
