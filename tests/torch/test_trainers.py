import pytest
from torch.utils import data

from feedline.torch import DataLoader, adopt
from tests.facade.cases import run_offline


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_two_ranks_are_fed_by_feedline_as_by_torch_and_resume(trainer, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 2]
    printed = run_offline(*launcher, "-m", "tests.torch.jobs", trainer, tmp_path)
    assert printed.count("passed") == 2


def test_adopting_torchs_loader_gives_ours_with_the_same_options():
    loader = adopt(data.DataLoader(range(5), 2, drop_last=True), num_workers="auto")
    assert type(loader) is DataLoader
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_someone_elses_subclass_is_left_in_use_with_a_warning():
    loader = type("Theirs", (data.DataLoader,), {})(range(5))
    with pytest.warns(UserWarning, match="can't stand in for a Theirs"):
        assert adopt(loader) is loader


def test_adopt_names_what_it_takes():
    with pytest.raises(TypeError, match="Accelerator, a Trainer or a DataLoader, not a list"):
        adopt([])
