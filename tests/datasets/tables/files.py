"""What the tests of Parquet and tables share."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import DataLoader
from feedline.datasets import TableAdapter

ROOT = Path(__file__).parents[3]


def public(name):
    if not (path := ROOT.parent / "shared" / "data" / name).exists():
        pytest.skip(f"the public test data isn't at {path}")
    return path


def pyarrow19_path():
    packages = Path(sys.prefix, "pyarrow19")
    assert packages.is_dir(), "`make test` installs requirements-pyarrow19.txt there"
    return os.pathsep.join(map(str, [packages, ROOT]))


def numbered(start, stop):
    ids = np.arange(start, stop)
    return pa.table({"id": ids, "x": (ids / 2).astype(np.float32), "pair": [[i, -i] for i in ids]})


def write_parts(folder, sizes, group=10):
    edges = np.cumsum([0, *sizes])
    for part in range(len(sizes)):
        table = numbered(edges[part], edges[part + 1])
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=group)
    return folder


def load(dataset, batch_size=1000, **options):
    with DataLoader(dataset, batch_size, **{"num_workers": 0, "seed": 0, **options}) as loader:
        return list(loader)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [number for batch in ids(batches) for number in batch]


def plain(value):
    """Arrays as lists, at any depth."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


class Runs(TableAdapter):
    """Splits of these many consecutive ids, in chunks of three. Notes the rows asked of it."""

    schema = pa.schema([("id", pa.int64())])

    def __init__(self, sizes):
        self.edges, self.asked = np.cumsum([0, *sizes]).tolist(), []

    def splits(self, filter):
        return range(len(self.edges) - 1)

    def count(self, split):
        return self.edges[split + 1] - self.edges[split]

    def read(self, split, columns):
        return self.head(split, columns, self.edges[split + 1] - self.edges[split])

    def head(self, split, columns, rows):
        self.asked.append(rows)
        start = self.edges[split]
        return pa.table({"id": np.arange(start, start + rows)}).to_batches(3)
