"""`feedline tune` on data files. It runs in this process, so that the dataset can be looked at."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline
from feedline import _cli
from tests.datasets.tar.shards import write
from tests.datasets.tokens.files import write_llm_c, write_megatron

QUICK = ["--batch-size", "4", "--tuning-steps", "3", "--max-workers", "1", "--time-budget", "60"]
LINES = "".join(json.dumps({"ids": list(range(n)), f"key {n}": n}) + "\n" for n in range(20))


def png(width):
    file = io.BytesIO()
    Image.new("L", (width, 9)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / ".cache"))
    for folder in ("tar", "parquet", "text", "tokens", "photos/cats", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    for n in range(2):
        write(tmp_path / f"tar/{n}.tar", [(f"{n}-{i}.png", png(5 + i)) for i in range(6)])
        pq.write_table(pa.table({"x": [1, None] * 20}), f"parquet/{n}.parquet")
    (tmp_path / "text/a.jsonl").write_text(LINES)
    (tmp_path / "text/b.json.gz").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "text/c.json").write_text(LINES)
    write_llm_c(tmp_path / "tokens/a.bin", range(2048))
    write_megatron(tmp_path / "tokens/b.bin", [range(1024)])
    np.arange(800, dtype=np.uint16).tofile("bare.bin")
    np.arange(800, dtype=np.uint16).tofile("bare.ds")
    (tmp_path / "photos/cats/a.png").write_bytes(png(5))
    (tmp_path / "photos/metadata.jsonl").write_text(LINES)


@pytest.fixture
def timed(monkeypatch, capsys):
    """Runs the command, and returns the dataset that it timed."""

    def run(*arguments):
        seen = []

        def tune(dataset, *args, **options):
            seen.append(dataset)
            return feedline.tune(dataset, *args, **options)

        monkeypatch.setattr(_cli.tune, "tune", tune)
        assert _cli.main(["tune", *arguments, *QUICK, "--json"]) == 0
        out, err = capsys.readouterr()
        assert all(row["batches"] for row in json.loads(out)["table"])
        assert f"Timing {type(seen[0]).__name__}, of length {len(seen[0])}." in err
        return seen[0]

    return run


@pytest.mark.parametrize(
    ("arguments", "kind", "length"),
    [
        ("tar", "TarDataset", 12),
        ("tar/{0..1}.tar", "TarDataset", 12),
        ("parquet", "ParquetDataset", 80),
        ("parquet/0.parquet parquet/1.parquet", "ParquetDataset", 80),
        ("text", "JsonLinesDataset", 40),
        ("text/*.json", "JsonLinesDataset", 20),
        ("file://HERE/text/a.jsonl", "JsonLinesDataset", 20),
        ("tokens", "TokenDataset", 3),
        ("bare.ds --dtype uint16 --seq-len 8", "TokenDataset", 100),
        ("photos", "ImageFolder", 1),
    ],
)
def test_the_files_names_choose_the_dataset(timed, tmp_path, arguments, kind, length):
    dataset = timed(*(part.replace("HERE", str(tmp_path)) for part in arguments.split()))
    assert (type(dataset).__name__, len(dataset)) == (kind, length)


def test_images_in_shards_are_cut_to_squares(timed):
    assert timed("tar/0.tar", "--image-size", "7")[3]["png"].shape == (7, 7, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("bare.bin", "with --dtype"),
        ("bare.bin --dtype float", "integer type"),
        ("bare.bin --dtype uint16", "only 800 tokens"),
        ("bare.ds", "are no images, tar shards"),
        ("tar parquet", "are tar shards and Parquet"),
        ("tar/*.tgz", "files at tar/*.tgz"),
        ("missing.jsonl", "doesn't exist"),
        ("empty", "empty"),
        ("text --lanes 2", "--lanes is only for iterable datasets"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, words):
    assert _cli.main(["tune", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_bad_sample_is_named_without_a_traceback(tmp_path, capsys):
    (tmp_path / "bad.jsonl").write_text("{\n")
    assert _cli.main(["tune", "bad.jsonl", *QUICK]) == 2
    assert "bad.jsonl, line 1, is not JSON" in capsys.readouterr().err.splitlines()[-1]
