import pickle
import subprocess
import sys
import threading

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import SharedList

leaves = st.text(st.characters()) | st.binary() | st.integers() | st.none() | st.just("\udcff")
items = st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner), max_leaves=4)


@settings(derandomize=True, deadline=None)
@given(st.lists(items), st.slices(8))
def test_it_reads_like_the_list(values, part):
    shared = SharedList(iter(values))
    assert list(shared) == values
    assert [shared[-n] for n in range(1, len(shared) + 1)] == values[::-1]
    assert shared[part] == values[part]
    with pytest.raises(IndexError):
        shared[len(values)]


def test_pickling_leaves_the_items_out_of_band():
    shared, buffers = SharedList(f"file{n}" for n in range(10_000)), []
    head = pickle.dumps(shared, 5, buffer_callback=buffers.append)
    assert len(head) < 1000
    assert pickle.loads(head, buffers=buffers)[np.int64(9999)] == "file9999"


def test_items_may_be_of_a_class_that_cannot_be_imported():
    class Local:
        def __init__(self, value):
            self.value = value

    shared = cloudpickle.loads(cloudpickle.dumps(SharedList([Local(1), Local(np.arange(3))])))
    assert shared[1].value.tolist() == [0, 1, 2]
    shared[1].value[0] = 9
    assert shared[1].value[0] == 0


def test_an_item_that_cannot_be_stored_is_named():
    with pytest.raises(TypeError, match="item 1"):
        SharedList(["a", threading.Lock()])


@pytest.mark.skipif(sys.platform != "linux", reason="reads a forked process's private memory")
def test_a_forked_reader_copies_a_list_but_not_a_shared_one():
    script = """
import os, psutil
from feedline.datasets import SharedList
plain = [f"{n:0200}" for n in range(100_000)]
for names in plain, SharedList(plain):
    if not os.fork():
        before = psutil.Process().memory_full_info().uss
        sum(map(len, names))
        print(psutil.Process().memory_full_info().uss - before, flush=True)
        os._exit(0)
    os.wait()
"""
    plain, shared = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert plain > 20e6
    assert shared < plain / 10
