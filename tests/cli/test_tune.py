import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline

SOURCE = """
import argparse
import numpy as np
import feedline
from neighbour import LENGTH

argparse.ArgumentParser().parse_args()
print("chatter at import")

class Rows:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        print("chatter in a worker")
        return np.full(4, index)

def stream():
    yield from range(LENGTH)

def needs(argument): ...

def broken():
    return 1 / 0

rows, once, empty, number = Rows(), stream(), [], 3
loader = feedline.DataLoader(rows)
ragged = [np.zeros(n) for n in range(LENGTH)]

def longest(samples):
    return max(samples, key=len)

if __name__ == "__main__":
    raise SystemExit("the script was run")
"""
QUICK = ("--batch-size", "2", "--tuning-steps", "6", "--max-workers", "2")


@pytest.fixture
def command(tmp_path):
    (tmp_path / "project").mkdir()
    for name in ("data.py", "json.py", "my data.py"):
        (tmp_path / "project" / name).write_text(SOURCE)
    (tmp_path / "project" / "neighbour.py").write_text("LENGTH = 200")
    root = str(Path(feedline.__file__).parents[1])

    def run(*arguments, cwd="."):
        return subprocess.run(
            [sys.executable, "-m", "feedline", "tune", *arguments],
            cwd=tmp_path / cwd,
            env=os.environ | {"PYTHONPATH": root},
            capture_output=True,
            text=True,
        )

    return run


def test_it_prints_a_table_and_its_choice(command):
    result = command("project/data.py:rows", *QUICK)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[0].split()[:2] == ["workers", "samples/s"]
    (chosen,) = (line.split()[0] for line in lines if line.endswith("<- chosen"))
    assert lines[-1].startswith(f"Use {chosen} worker")


@pytest.mark.parametrize(
    "arguments",
    [
        ["project/data.py:Rows"],
        ["project/data.py:stream"],
        ["project/json.py:rows"],  # a name that is taken
        ["project/my data.py:rows"],
        ["project/data.py:ragged", "--collate", "project/data.py:longest"],
    ],
)
def test_json_is_all_that_reaches_standard_output(command, arguments):
    result = command(*arguments, *QUICK, "--json")
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    assert facts["num_workers"] in [row["num_workers"] for row in facts["table"]]
    assert result.stderr.count("chatter at import") == 1


def test_a_module_is_found_from_the_current_folder(command, tmp_path):
    (tmp_path / "project" / "json.py").unlink()
    result = command("data:rows", *QUICK, "--step-time", "30", "--json", cwd="project")
    assert json.loads(result.stdout)["num_workers"] == 1


def test_a_folder_of_images_of_any_size_is_timed_and_plotted(command, tmp_path):
    for n in range(12):
        (folder := tmp_path / "photos" / f"class{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30 + n, 50 - n)).save(folder / f"{n}.jpg")
    result = command("photos", *QUICK, "--plot", "out.png")
    assert result.returncode == 0, result.stderr
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.format == "PNG"
        red, _, blue = np.asarray(picture.convert("RGB"), int).reshape(-1, 3).T
    assert np.count_nonzero(blue > red + 100) > 100  # the line of throughput


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "FILE.py:NAME, module:NAME or a folder of images"),
        (["nowhere/"], "doesn't exist"),
        (["project/data.py"], "FILE.py:NAME"),
        (["missing.py:rows"], "no file"),
        (["missing.module:rows"], "no module 'missing.module'"),
        (["project/data.py:nothing"], "has no 'nothing'"),
        (["project/data.py:raged"], "Did you mean 'ragged'"),
        (["project/data.py:loader"], "is a DataLoader"),
        (["project/data.py:number"], "not a dataset"),
        (["project/data.py:needs"], "no arguments"),
        (["project/data.py:once"], "only once"),
        (["project/data.py:empty"], "no batches"),
        (["project"], "project"),
        (["project/data.py:rows", "--batch-size", "0"], "--batch-size"),
        (["project/data.py:rows", "--step-time", "nan"], "--step-time"),
        (["project/data.py:rows", "--lanes", "2"], "lanes"),
        (["project/data.py:rows", "--plot", "no/out.png"], "no folder"),
        (["project/data.py:rows", "--plot", "out.doc"], ".png"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(command, arguments, words):
    result = command(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_failure_in_the_users_code_keeps_its_traceback(command):
    result = command("project/data.py:broken")
    assert result.returncode == 1
    assert "return 1 / 0" in result.stderr
