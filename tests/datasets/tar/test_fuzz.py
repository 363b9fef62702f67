import ast
import subprocess
import sys
import tarfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets._tar.headers import walk
from tests.datasets.tar.shards import archive

NAMES = st.text("ab.é猫 =\n/", min_size=1, max_size=150).filter(lambda name: name[-1] != "/")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(NAMES, st.binary(max_size=1100)), max_size=5),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_whatever_tarfile_writes_is_read_back(members, form):
    data = archive(members, format=form)
    found = walk(lambda offset, length: data[offset : offset + length], "shard")
    assert [(m.name.decode(), data[m.offset : m.offset + m.size]) for m in found] == members


def test_mutated_files_are_read_or_refused_by_name_within_caps(tmp_path):
    command = [sys.executable, "-m", "tests.datasets.tar.fuzz", tmp_path, "400"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    outcomes = [(what, outcome) for what in ("idx", "tar") for outcome in ("read", "refused")]
    assert ast.literal_eval(output) == [("cache", "refused"), *outcomes]
