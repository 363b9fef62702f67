import pytest

from tests.datasets.cache.counted import Counted


@pytest.fixture
def source(tmp_path):
    return Counted(tmp_path / "log")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(params=["memory", "disk"])
def path(request, folder):
    return folder if request.param == "disk" else None
