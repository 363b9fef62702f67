"""What all the loaders have in common. JAX's is a subclass of `feedline.DataLoader`."""

import pkgutil

import pytest

from tests.support import lists


@pytest.fixture(params=["feedline", "feedline.torch", "feedline.paddle"])
def loader_class(request):
    return pkgutil.resolve_name(f"{request.param}:DataLoader")


class Told:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 10 * self.epoch + index


def test_the_common_attributes_describe_the_loader(loader_class):
    loader = loader_class(range(5), batch_size=2, num_workers=1)
    assert (loader.epoch, loader.padding, loader.num_workers) == (0, 0, 1)
    assert list(loader.sampler) == [0, 1, 2, 3, 4]
    assert [list(batch) for batch in loader.batch_sampler] == lists(loader) == [[0, 1], [2, 3], [4]]
    assert loader.epoch == 1
    assert loader_class(range(5), num_workers="auto").num_workers == "auto"


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"seed": 0}])
def test_set_epoch_reaches_the_dataset(loader_class, options):
    with loader_class(Told(), batch_size=4, num_workers=1, **options) as loader:
        for epoch in (3, 7):
            loader.set_epoch(epoch)
            assert loader.epoch == epoch
            assert lists(loader) == [[10 * epoch + index for index in range(4)]]


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_subclass_keeps_attributes_of_its_own(loader_class, options, when):
    names = ["epoch", "seed", "padding", "device", "shard", "executor", "progress", "lanes"]
    names += ["_engine", "_options", "_epoch", "_driver", "_settings", "_state"]

    class Mine(loader_class):
        def __init__(self, *args, **kwargs):
            for name in names * (when == "before"):
                setattr(self, name, f"my {name}")
            super().__init__(*args, **kwargs)
            for name in names * (when == "after"):
                setattr(self, name, f"my {name}")

    loader = Mine(range(4), batch_size=2, num_workers=0, **options)
    assert lists(loader) == [[0, 1], [2, 3]]
    assert loader.state_dict()["epoch"] == 1
    assert [getattr(loader, name) for name in names] == [f"my {name}" for name in names]
