import pytest

from feedline.images import _wheels


@pytest.fixture(params=["wheels", "pillow"])
def libraries(request, monkeypatch):
    """Runs a test with the fast libraries, and as on a platform that has none."""
    names = ["simplejpeg", "cykooz_resizer"]
    assert all(map(_wheels.load, names))
    if request.param == "pillow":
        monkeypatch.setattr(_wheels, "_modules", dict.fromkeys(names))
