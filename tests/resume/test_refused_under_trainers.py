"""A checkpoint that a plain loop would refuse only costs a trainer its place in the epoch."""

import functools

import pytest
import torch

from feedline.torch import DataLoader, adopt
from tests.resume.trainers import under_lightning
from tests.support import lists

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

RULES = pytest.mark.parametrize("options", [{}, {"seed": 0}], ids=["torch's rules", "feedline's"])


def build(length, shuffle=False, **options):
    torch.manual_seed(0)
    return DataLoader(range(length), 4, shuffle, **options)


def batches(length):
    return [list(range(start, start + 4)) for start in range(0, length, 4)]


@RULES
def test_lightning_warns_and_starts_the_epoch_afresh(options, tmp_path):
    _, checkpoints = under_lightning(functools.partial(build, 12, **options), tmp_path, None)
    longer = functools.partial(build, 16, **options)
    with pytest.warns(UserWarning, match="starts its epoch afresh.*12"):
        rest, _ = under_lightning(longer, tmp_path, dict(checkpoints)[4])
    # Lightning goes on counting from the one batch that the epoch has had.
    assert rest == batches(16)[:3] + batches(16)


def test_lightning_starts_the_checkpoints_epoch_afresh_and_not_the_first(tmp_path):
    shorter, longer = (functools.partial(build, n, True, seed=0) for n in (12, 16))
    _, checkpoints = under_lightning(shorter, tmp_path, None)
    whole, _ = under_lightning(longer, tmp_path / "whole", None)
    with pytest.warns(UserWarning, match="starts its epoch afresh"):
        rest, _ = under_lightning(longer, tmp_path, dict(checkpoints)[4])
    assert rest == whole[4:7] + whole[8:]


@pytest.fixture
def prepare():
    import accelerate

    def prepare(length, **options):
        torch.manual_seed(0)  # The seedable sampler takes its seed from this.
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = adopt(accelerate.Accelerator(cpu=True, dataloader_config=config))
        return accelerator, accelerator.prepare(build(length, True, **options))

    yield prepare
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def until_epoch_three(loader):
    return [lists(loader) for _ in range(loader.epoch, 3)]


@RULES
@pytest.mark.parametrize(("steps", "epoch"), [(1, 0), (4, 1), (6, 2)])
def test_accelerate_warns_and_starts_the_epoch_afresh(prepare, options, steps, epoch, tmp_path):
    accelerator, loader = prepare(12, **options)
    for step, _ in enumerate((batch for _ in range(2) for batch in loader), 1):
        if step == steps:
            accelerator.save_state(tmp_path)
    whole = until_epoch_three(prepare(16, **options)[1])
    accelerator, loader = prepare(16, **options)
    with pytest.warns(UserWarning, match="starts its epoch afresh.*12"):
        accelerator.load_state(tmp_path)
    assert until_epoch_three(loader) == whole[epoch:]


@pytest.mark.parametrize("text", ['{"epo', "{}", "[]"])
def test_accelerate_leaves_the_epoch_alone_if_the_file_is_unreadable(prepare, tmp_path, text):
    accelerator, loader = prepare(12)
    list(loader)
    accelerator.save_state(tmp_path)
    (tmp_path / "feedline_loader_0_rank_0.json").write_text(text)
    accelerator, loader = prepare(12)
    with pytest.warns(UserWarning, match="starts its epoch afresh"):
        accelerator.load_state(tmp_path)
    assert len(until_epoch_three(loader)) == 3
