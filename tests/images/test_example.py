import os
import re
import subprocess
import sys

from tests.images.photos import photo
from tests.support import ROOT


def test_the_imagenet_example_learns_to_tell_two_photographs_apart(tmp_path):
    for name in ("china", "flower"):
        for number in range(24):
            folder = tmp_path / ("val" if number % 3 == 0 else "train") / name
            folder.mkdir(parents=True, exist_ok=True)
            part = photo(name).reduce(4).crop((2 * number, 0, 2 * number + 100, 100))
            part.save(folder / f"{number}.jpg")
    arguments = [tmp_path, "--epochs=8", "--batch-size=8", "--size=32"]
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/imagenet.py", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        text=True,
    )
    assert float(re.search(r"Epoch 8: validation accuracy ([\d.]+)%", output)[1]) >= 90
