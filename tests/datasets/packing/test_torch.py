import runpy

from feedline.datasets import PackedDataset
from tests.datasets.packing.corpus import documents, loader, same
from tests.drop_ins.cases import run_offline
from tests.support import ROOT


def test_the_torch_drop_in_gives_the_same_batches_as_tensors():
    from feedline.torch import DataLoader

    packed = PackedDataset(documents(90), 16)
    drop_in = DataLoader(packed, 2, shuffle=True, num_workers=2)
    batches = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in drop_in]
    assert same(batches, loader(packed, shuffle=True, seed=drop_in.seed))


def test_rows_have_the_right_loss_in_transformers_and_resume_under_torch_trainers(tmp_path):
    assert "passed" in run_offline("-m", "tests.datasets.packing.under_trainers", tmp_path)


def test_the_torch_example_learns_and_resumes_to_the_loss_of_an_unbroken_run(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))
    write_corpus, train = example["write_corpus"], example["train"]
    write_corpus(tmp_path)
    unbroken = train(tmp_path, stop_at=6)
    (tmp_path / "checkpoint.pt").unlink()
    assert train(tmp_path, stop_at=2) > train(tmp_path, stop_at=6) == unbroken
