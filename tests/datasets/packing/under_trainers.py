"""Packed rows under transformers and Lightning. It runs alone, or on several ranks by torchrun."""

import os
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import transformers

import feedline.torch
from feedline.datasets import PackedDataset
from tests.datasets.packing.corpus import EOS, documents, epochs, loader

SHARD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PACKED = PackedDataset(documents(90), 16, split=False, eos=EOS)
OPTIONS = {"shuffle": True, "seed": 3, "steps_per_epoch": 3}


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
    model, docs = transformers.LlamaForCausalLM(config).eval(), documents(12, longest=14)
    alone = [torch.tensor([[*doc, EOS]]) for doc in docs]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    expected = pytest.approx(total.item() / sum(map(len, docs)), rel=1e-5)
    (batch,) = loader(PackedDataset(docs, 32, split=False, eos=EOS), 8, framework="torch")
    assert model(**batch).loss.item() == expected
    assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != expected


def hugging_faces_trainer_gets_the_loaders_batches_and_resumes(folder):
    class Model(torch.nn.Linear):
        def forward(self, input_ids, position_ids, labels):
            seen.append(input_ids.tolist())
            return {"loss": self.weight.sum() + self.bias.sum()}

    class Shuffling(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(feedline.torch.DataLoader(PACKED, 2, **OPTIONS))

    def train(kind, resume=None):
        seen.clear()
        arguments = transformers.TrainingArguments(
            str(folder),
            use_cpu=True,
            max_steps=9,
            per_device_train_batch_size=2,
            save_steps=4,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = kind(Model(1, 1), arguments, train_dataset=PACKED)
        feedline.torch.adopt(trainer, num_workers="auto").train(resume and str(folder / resume))
        return seen

    seen, expected = [], natively(3, shard=SHARD, **OPTIONS)
    assert train(Shuffling) == expected
    assert train(Shuffling, "checkpoint-4") == expected[4:]
    if SHARD[1] == 1:
        assert train(transformers.Trainer) == natively(1)[:9]
        assert train(transformers.Trainer, "checkpoint-4") == natively(1)[4:9]
    else:
        with pytest.raises(ValueError, match="needs steps_per_epoch"):
            train(transformers.Trainer)


def lightning_gets_the_loaders_batches_and_resumes(folder, make, options):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch["input_ids"].tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(saving, resume=None):
        seen.clear()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", save_top_k=-1, every_n_train_steps=saving
        )
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=SHARD[1], max_epochs=3, callbacks=saver, **quiet
        )
        trainer.fit(Model(), make(PACKED, batch_size=16, **options), ckpt_path=resume)
        return seen

    seen = []
    expected = natively(3, **{"batch_size": 16, **options, "shard": SHARD, "framework": "numpy"})
    assert fit(saving=1) == expected
    for step in (2, len(expected) // 3, len(expected) // 3 + 1):
        assert fit(0, folder / f"step={step}.ckpt") == expected[step:], step


if __name__ == "__main__":
    warnings.filterwarnings("error", "The loader starts its epoch afresh")
    scratch = Path(sys.argv[1])
    native = {**OPTIONS, "framework": "torch", "shard": SHARD}
    lightning_gets_the_loaders_batches_and_resumes(scratch / "a", feedline.DataLoader, native)
    drop_in = feedline.torch.DataLoader
    lightning_gets_the_loaders_batches_and_resumes(scratch / "b", drop_in, OPTIONS)
    if SHARD[1] == 1:
        whole_passes = {**OPTIONS, "steps_per_epoch": None}
        lightning_gets_the_loaders_batches_and_resumes(scratch / "c", drop_in, whole_passes)
    a_row_has_the_loss_of_its_documents_taken_one_by_one()
    hugging_faces_trainer_gets_the_loaders_batches_and_resumes(scratch / "d")
    print("passed")
