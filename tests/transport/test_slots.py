"""One copy, and safe."""

import dataclasses
import gc
import os
import threading

import numpy as np
import pytest

from feedline import DataLoader
from feedline._transport import libc
from feedline._transport.regions import region_at
from tests.support import Calls, frozen, output_of, slot_bytes


def image(index):
    return np.full(50_000, index, "float32")


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.linux
@pytest.mark.parametrize("count", [0, 2])
def test_batches_lie_in_a_few_aligned_recycled_slots(count):
    places = set()
    for batch in DataLoader(Calls(400, image), 2, num_workers=count, prefetch_factor=2):
        assert region_at(batch.ctypes.data) is not None
        assert address(batch) % 64 == 0
        places.add(region_at(batch.ctypes.data))
    assert len(places) <= 8


@pytest.mark.linux
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_the_framework_sees_the_slot_itself(framework):
    import psutil

    batch = next(iter(DataLoader(Calls(4, image), 2, num_workers=1, framework=framework)))
    slots = [m.addr for m in psutil.Process().memory_maps(False) if "memfd:feedline" in m.path]
    spans = [range(*(int(end, 16) for end in slot.split("-"))) for slot in slots]
    assert any(batch.data_ptr() in span for span in spans)


@pytest.mark.parametrize("view", ["slice", "buffer", "torch", "paddle", "dlpack"])
def test_any_kept_view_stays_valid_and_writable(workers, view):
    import torch

    keep = {"buffer": lambda batch: memoryview(batch[0]), "dlpack": torch.from_dlpack}
    framework = view if view in ("torch", "paddle") else "numpy"
    with DataLoader(Calls(40, image), 1, framework=framework, **workers) as loader:
        kept = [keep.get(view, lambda batch: batch)(batch) for batch in loader]
        kept = [each[3:9] if view == "buffer" else each[0, 3:9] for each in kept]
        list(loader)
    gc.collect()
    for index, each in enumerate(kept):
        each[0] = -1.0
        assert each.tolist() == [-1.0] + [index] * 5


def test_batches_may_vary_in_size_and_be_empty(processes):
    sizes = [0, 10, 3_000_000, 1, 70_000, 0, 5_000_000, 2] * 2
    dataset = Calls(16, lambda i: (np.full(sizes[i], i, "uint8"), np.arange(sizes[i] // 3)))
    for index, (first, second) in enumerate(DataLoader(dataset, **processes)):
        assert frozen((first[0], second[0])) == frozen(dataset[index])


@pytest.mark.linux
def test_a_batch_may_exceed_two_gigabytes():
    dataset = Calls(9, lambda i: np.broadcast_to(np.uint8(i), (250_000_000,)))
    (batch,) = DataLoader(dataset, 9, num_workers=1)
    assert batch[:, [0, -1]].tolist() == [[i, i] for i in range(9)]


def test_a_batch_too_large_for_memory_is_a_clear_error(workers):
    dataset = Calls(64, lambda _: np.broadcast_to(np.uint8(0), (1 << 36,)))
    with pytest.raises(MemoryError, match=r"A batch needs .* smaller batch_size"):
        list(DataLoader(dataset, 64, **workers))


@dataclasses.dataclass
class Bundle:
    parts: dict


def test_whatever_a_collate_fn_returns_arrives_as_it_was(processes):
    def collate(_):
        grid = np.arange(24.0).reshape(2, 3, 4)
        arrays = [grid[:, ::2, ::-1], grid.transpose(2, 0, 1), grid.astype(">i2"), np.array(5)]
        arrays += [np.array(["ab"]), np.zeros(2, "i2,f4"), np.array([3], "datetime64[s]")]
        return Bundle({"arrays": arrays, "bytes": b"x" * 500_000, "set": {1}, "none": None})

    batch = next(iter(DataLoader([0], collate_fn=collate, **processes)))
    assert frozen(batch) == frozen(collate(None))
    assert batch.parts["arrays"][1].strides == collate(None).parts["arrays"][1].strides


@pytest.mark.linux
def test_framework_tensors_from_a_collate_fn_arrive_as_they_were():
    import paddle
    import torch

    def collate(_):
        grid = torch.arange(24.0).reshape(1, 2, 3, 4)
        last = grid.contiguous(memory_format=torch.channels_last)
        odd = [
            grid.bfloat16(),
            grid[..., ::2],
            last,
            grid.to_sparse(),
            grid.clone().requires_grad_(),
        ]
        return odd, paddle.arange(3).astype("bfloat16"), torch.utils.data.default_collate([grid])

    tensors, bfloat, stacked = next(iter(DataLoader([0], collate_fn=collate, num_workers=1)))
    torch.testing.assert_close(tensors, collate(None)[0])
    assert tensors[2].is_contiguous(memory_format=torch.channels_last)
    assert tensors[4].requires_grad
    assert (bfloat.dtype, bfloat.astype("float32").tolist()) == (paddle.bfloat16, [0, 1, 2])
    assert stacked.shape == (1, 1, 2, 3, 4)


@pytest.mark.parametrize(
    "ml_dtypes", ["", "sys.modules['ml_dtypes'] = None"], ids=["with", "without"]
)
def test_bfloat16_is_collated_with_or_without_ml_dtypes(ml_dtypes):
    source = f"""
        import sys; {ml_dtypes}
        import torch, feedline
        rows = list(torch.arange(2, dtype=torch.bfloat16))
        print(*feedline.DataLoader(rows, 2, num_workers=1, framework="torch"))
    """
    assert output_of(source) == "tensor([0., 1.], dtype=torch.bfloat16)\n"


@pytest.mark.linux
@pytest.mark.parametrize("kernel", ["new", "old"])
def test_a_kept_batch_is_private_in_a_forked_child(kernel, monkeypatch):
    if kernel == "old":
        monkeypatch.setattr(libc, "_MADV_POPULATE_WRITE", 9999)
    batches = iter(DataLoader(Calls(60, image), num_workers=1, prefetch_factor=1))
    written, dropped = next(batches), next(batches)
    wait, go = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(wait, 1)
        written[:] = -1
        os._exit(0 if (dropped == 1).all() else 1)
    del dropped
    assert [batch[0, 0] for batch in batches] == list(range(2, 60))
    os.write(go, b"!")
    assert os.waitpid(pid, 0)[1] == 0
    assert (written == 0).all()
    os.close(wait)
    os.close(go)


def fork_and_wait():
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)


@pytest.mark.linux
@pytest.mark.parametrize("closed", [False, True])
def test_a_fork_loses_none_of_another_threads_writes_to_a_kept_batch(closed):
    def count():
        while not done.is_set():
            np.add(pages, 1, out=pages)
            rounds.append(None)

    with DataLoader(Calls(3, lambda _: np.zeros(4_000_000)), None, num_workers=1) as loader:
        batches = iter(loader)
        pages, done, rounds = next(batches)[::512], threading.Event(), []
        if closed:
            loader.close()
        writer = threading.Thread(target=count)
        writer.start()
        fork_and_wait()
        done.set()
        writer.join()
    assert set(pages.tolist()) == {len(rounds)}


@pytest.mark.linux
def test_a_fork_between_the_batches_of_one_task_changes_none():
    dataset = Calls(200, lambda i: np.full(3, i) if i < 8 else str(i))
    loader = DataLoader(dataset, None, num_workers=1)
    tuner = loader._feedline_engine.monitor.tuner
    tuner.begin_epoch = tuner.review = lambda *_: None
    tuner.settings = tuner.settings._replace(group=8, depth=1)
    batches = iter(loader)
    next(batches)
    fork_and_wait()
    arena = batches._epoch.scheduler._pools.arena
    arena.acquire().used = 0  # Its slot goes to a task that has no arrays.
    assert [next(batches)[0] for _ in range(7)] == list(range(1, 8))


@pytest.mark.linux
def test_a_closed_loaders_slots_are_freed_one_by_one_as_their_batches_go():
    with DataLoader(Calls(2, lambda _: np.ones(1_000_000)), None, num_workers=1) as loader:
        batches = iter(loader)
        kept = [next(batches), next(batches)]
        file = os.dup(batches._epoch.scheduler._pools.arena.file.fileno())
    sizes = []
    for _ in range(3):
        sizes.append(os.fstat(file).st_blocks * 512 // 8_000_000)
        del kept[-1:]
    os.close(file)
    assert sizes == [2, 1, 0]


@pytest.mark.linux
def test_keeping_labels_or_everything_does_not_grow_the_pool():
    dataset = Calls(400, lambda i: (np.full(300_000, i, "float32"), i))
    before = slot_bytes()
    loader, labels = DataLoader(dataset, 2, num_workers=1, prefetch_factor=2), []
    for images, label in loader:
        labels.append(label)
        assert region_at(images.ctypes.data) is not None
    kept = list(loader)
    assert slot_bytes() - before < 16 * 2.6e6
    assert [images[1, -1] for images, _ in kept] == [label[1] for label in labels]


def test_a_hundred_thousand_batches_are_kept_with_256_descriptors():
    source = """
        import resource, numpy as np, feedline
        from tests.support import Calls
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        kept = list(feedline.DataLoader(Calls(100_000, lambda i: np.full(4, i)), num_workers=2))
        print((np.concatenate(kept)[:, 3] == np.arange(100_000)).all())
    """
    assert output_of(source) == "True\n"


def test_forty_megabyte_batches_need_no_room_in_dev_shm():
    source = """
        import numpy as np, feedline
        from tests.support import Calls
        dataset = Calls(80, lambda i: np.full(1_000_000, i, "float32"))
        batches = list(feedline.DataLoader(dataset, 10, num_workers=2))
        print(sum(int(batch[-1, -1]) for batch in batches))
    """
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    assert output_of(source, "unshare", "-rm", "sh", "-c", mount, "sh") == "352\n"


def test_a_limit_on_file_size_is_no_obstacle():
    source = """
        import resource, feedline
        from tests.support import Calls
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        print(sum(int(batch.sum()) for batch in feedline.DataLoader(Calls(100), 5, num_workers=2)))
    """
    assert output_of(source) == "4950\n"
