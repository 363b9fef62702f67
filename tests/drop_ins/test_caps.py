"""What both drop-in loaders add to their frameworks' arguments."""

import pkgutil
import time

import pytest

from tests.support import Calls


@pytest.mark.parametrize("cap", [{"max_workers": 1}, {"memory_limit": "1 kB"}])
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_the_tuner_can_be_capped(framework, cap):
    loader_class = pkgutil.resolve_name(f"feedline.{framework}:DataLoader")
    slow = Calls(60, lambda index: time.sleep(0.01) or index)
    with loader_class(slow, batch_size=2, num_workers="auto", **cap) as loader:
        assert len(list(loader)) == 30
        assert loader.report().num_workers == 1
    with pytest.raises(ValueError, match=next(iter(cap))):
        loader_class(slow, **dict.fromkeys(cap, -1))
