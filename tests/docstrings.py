"""Runs the examples in the public docstrings: `python -m tests.docstrings [PART OF A NAME ...]`.

They run in a temporary folder that holds the files below. They may use `np`, `feedline`, and the
names in `feedline`, `feedline.datasets`, `feedline.images` and `feedline.samplers`.
"""

import contextlib
import doctest
import inspect
import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import feedline
from tests.test_public import everything, exported

IMPORTED = ["feedline", "feedline.datasets", "feedline.images", "feedline.samplers"]


def write_files():
    jpeg = io.BytesIO()
    Image.new("RGB", (320, 240), "teal").save(jpeg, "JPEG")
    for folder in ("train/cat", "train/dog", "val/cat", "val/dog", "shards", "corpus", "events"):
        Path(folder).mkdir(parents=True)
    for folder in Path().glob("*/*"):
        for number in range(4):
            (folder / f"{number}.jpg").write_bytes(jpeg.getvalue())
    for shard in range(2):
        with tarfile.open(f"shards/train-{shard:03}.tar", "w") as tar:
            for number in range(8 * shard, 8 * shard + 8):
                for extension, data in (("jpg", jpeg.getvalue()), ("cls", b"%d" % (number % 2))):
                    member = tarfile.TarInfo(f"{number:04}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    lines = (json.dumps({"text": f"This is document {number}."}) for number in range(100))
    Path("corpus/000.jsonl").write_text("\n".join(lines))
    np.arange(50_000, dtype=np.uint16).tofile("train.bin")
    rows = {"id": np.arange(1000), "price": np.arange(1000) / 10, "label": np.arange(1000) % 2}
    pq.write_table(pa.table(rows), "events/000.parquet")


def main():
    names = {name: value for module in IMPORTED for name, value in exported(module).items()}
    names |= {"np": np, "feedline": feedline}
    examples = {}
    # JAX comes last, because workers can't fork once it has started.
    for name, value in sorted(everything(), key=lambda each: "jax" in each[0]):
        is_asked_for = not sys.argv[1:] or any(part in name for part in sys.argv[1:])
        if is_asked_for and callable(value):
            examples.setdefault(inspect.getdoc(value), name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files()
        for text, name in examples.items():
            runner.run(doctest.DocTestParser().get_doctest(text or "", dict(names), name, None, 0))
    sys.exit(runner.failures > 0 or not runner.tries)


if __name__ == "__main__":
    main()
