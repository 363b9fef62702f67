"""Runs the tests that start servers, in a network namespace that has only loopback."""

import pytest

from tests.datasets.storage.stores import run_with_store
from tests.datasets.tables.files import pyarrow19_path

pytestmark = pytest.mark.timeout(600)


def test_object_storage():
    run_with_store("tests/datasets/tables/in_stores.py")


def test_paimon_in_object_storage():
    run_with_store("tests/datasets/tables/paimon_in_s3.py", env={"PYTHONPATH": pyarrow19_path()})


def test_dask():
    run_with_store("tests/datasets/tables/with_dask.py")
