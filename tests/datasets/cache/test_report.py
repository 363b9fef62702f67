"""What the report says about a cache, and when it recommends one."""

import json

import PIL.Image
import pytest

from feedline import DataLoader
from feedline._report.caches import CacheMeter
from feedline._system import machine
from feedline.datasets import CachedDataset, ConcatDataset, ImageFolder
from feedline.images import CenterCrop, RandomResizedCrop
from tests.datasets.cache.counted import picture
from tests.report.runs import MIB, Script, loop, task
from tests.support import Calls, Stream


def report_on(dataset, epochs=2, **options):
    with DataLoader(dataset, 4, **{"num_workers": 0, **options}) as loader:
        for _ in range(epochs):
            list(loader)
        return loader.report()


def test_it_gives_the_hit_rate_and_size_over_all_workers(source, workers):
    report = report_on(CachedDataset(source), 4, **workers)
    (cache,) = json.loads(json.dumps(report.to_dict()))["caches"]
    assert (cache["hits"], cache["misses"], cache["samples"], cache["length"]) == (72, 24, 24, 24)
    assert (cache["hit_rate"], cache["latest_hit_rate"], cache["not_kept"]) == (0.75, 1, [])
    assert 24_000 < cache["bytes"] < 28_000
    assert "75% hits (100% in the latest epoch); 24 of 24 samples in 2" in str(report)


def test_it_finds_caches_inside_our_wrappers_and_the_users_own(source, folder):
    first, second = CachedDataset(source), CachedDataset(source, path=folder)
    report = report_on(ConcatDataset([first, Calls(24, second.__getitem__), first]))
    assert [cache["path"] for cache in report.to_dict()["caches"]] == [None, str(folder)]


def test_it_says_why_samples_were_read_again(folder):
    def sample(index):
        return {"image": picture(index)[0], "tags": [{"cat"}] if index == 1 else []}

    cached = CachedDataset(Calls(24, sample), max_bytes=20_000, path=folder)
    with open(next(folder.iterdir()), "r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    with pytest.warns(UserWarning, match="in place of a set"):
        full, unsupported, damaged = report_on(cached, 1, collate_fn=len).to_dict()["notes"]
    assert full.endswith("that it read, because it has reached its max_bytes of 19.5 KiB.")
    assert f"{folder} didn't keep 1 sample that it read" in unsupported
    assert damaged.endswith("read 1 damaged sample again.")


class Told(Calls):
    def set_epoch(self, epoch):
        self.epoch = epoch


DECODING = task(0.08, nbytes=32 * MIB)


def advice_on(dataset, timing=DECODING, wait=0.03):
    script = Script()
    script.recorder._caches = CacheMeter(dataset)
    script.recorder.begin_epoch(script.now, 1)
    return script.play(50, timing, loop(0.01, wait)).report().advice


@pytest.mark.parametrize(
    ("dataset", "timing", "wait", "recommended"),
    [
        (Calls(400), DECODING, 0.03, True),
        (Calls(400), DECODING._replace(cpu=0.001), 0.03, True),
        (Calls(600), DECODING, 0.03, False),
        (Calls(400), DECODING, 0, False),
        (Calls(400), task(0.08, nbytes=32 * MIB, read=0.01, collate=0.005), 0.03, False),
        (Stream(400), DECODING, 0.03, False),
        (Told(400), DECODING, 0.03, False),
        (CachedDataset(Calls(400)), DECODING, 0.03, False),
    ],
    ids=["cpu", "storage", "too large", "fed", "only copies", "stream", "epochs", "has one"],
)
def test_a_cache_is_recommended_only_if_it_would_fit_and_help(
    dataset, timing, wait, recommended, monkeypatch
):
    monkeypatch.setattr(machine, "available_memory", lambda: 1000 * MIB)
    advice = advice_on(dataset, timing, wait)
    assert ("(about 400 MiB), so a CachedDataset" in advice) == recommended
    assert ("CachedDataset" in advice) == recommended


def test_images_count_at_their_decoded_size_and_not_at_their_crops(tmp_path, monkeypatch):
    (tmp_path / "cat").mkdir()
    PIL.Image.new("1", (2048, 2048)).save(tmp_path / "cat/large.png")
    (tmp_path / "cat/broken.png").write_bytes(b"not an image")
    images = ImageFolder(tmp_path, RandomResizedCrop(224))
    assert "(about 24 MiB)" in advice_on(images)
    monkeypatch.setattr(machine, "available_memory", lambda: 40 * MIB)
    assert "CachedDataset" not in advice_on(images)
    assert "(about 2 MiB)" in advice_on(ImageFolder(tmp_path, CenterCrop(224)))
