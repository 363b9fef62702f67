"""What the loop sees when the user's code raises."""

import dataclasses
import errno
import sys
import threading
import traceback

import numpy as np
import pytest

from feedline import DataLoader
from tests.support import Calls, Stream, lists


def failing(bad, make_error):
    def load_sample(index):
        if index in bad:
            raise make_error()
        return index

    return load_sample


def printed(error):
    return "".join(traceback.format_exception(error)) + "".join(getattr(error, "__notes__", ()))


def test_an_exception_arrives_at_its_batch_with_type_index_and_traceback(workers):
    class Corrupt(Exception):
        pass

    batches = iter(DataLoader(Calls(8, failing({5}, lambda: Corrupt("bad file"))), 2, **workers))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(Corrupt, match=r"bad file.*sample 5") as caught:
        next(batches)
    assert "load_sample" in printed(caught.value)
    assert lists(batches) == [[6, 7]]


class Demanding(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"cannot read {path}")
        self.code = code


class Reformatting(Exception):
    def __init__(self, path):
        super().__init__(f"cannot read {path}")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    path: str
    code: int = 3


def unpicklable():
    error = ValueError("cannot read a.jpg")
    error.lock = threading.Lock()
    return error


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: Demanding("a.jpg", code=3),
        lambda: Reformatting("a.jpg"),
        unpicklable,
        lambda: Frozen("a.jpg"),
        lambda: Frozen(path="a.jpg", code=4),
        lambda: ValueError(np.arange(3)),
        lambda: KeyError("a.jpg"),
        lambda: FileNotFoundError(errno.ENOENT, "missing", "a.jpg"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "in a.jpg"),
    ],
)
@pytest.mark.parametrize("count", [0, 1])
def test_awkward_exceptions_keep_their_type_message_and_attributes(make_error, count):
    original = make_error()
    with pytest.raises(type(original)) as caught:
        list(DataLoader(Calls(4, failing({2}, make_error)), 2, num_workers=count))
    assert str(caught.value).startswith(str(original))
    assert "sample 2" in printed(caught.value)
    for attribute in ("code", "errno"):
        assert getattr(caught.value, attribute, None) == getattr(original, attribute, None)


@pytest.mark.parametrize("kind", [StopIteration, SystemExit])
def test_stop_iteration_and_exit_are_errors_not_short_epochs(workers, kind):
    with pytest.raises(RuntimeError, match=rf"{kind.__name__}.*sample 3"):
        list(DataLoader(Calls(8, failing({3}, kind)), 2, **workers))


def test_the_culprit_in_getitems_is_found(workers):
    class Batched(Calls):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(OSError, match="sample 6"):
        list(DataLoader(Batched(8, failing({6}, OSError)), 4, **workers))


def test_an_index_past_the_end_of_an_array_is_named():
    with pytest.raises(IndexError, match="sample 9"):
        list(DataLoader(np.arange(5), 2, sampler=[0, 9]))


def test_a_stream_that_raises_says_where(workers):
    batches = iter(DataLoader(Stream(8, failing({5}, OSError)), 2, **workers))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="sample 5 of lane 0"):
        next(batches)


def test_a_failing_sampler_raises_after_its_good_batches(workers):
    def sampler():
        yield from range(4)
        raise LookupError("no more")

    batches = iter(DataLoader(Calls(8), 2, sampler=sampler(), **workers))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(LookupError, match=r"no more.*sampler"):
        next(batches)


def test_a_failing_collate_fn_names_its_samples(workers):
    with pytest.raises(ZeroDivisionError, match=r"collating samples \[0, 1\]"):
        list(DataLoader(Calls(4), 2, collate_fn=lambda samples: 1 / samples[0], **workers))


@pytest.mark.parametrize("kind", [Calls, Stream])
def test_a_failing_worker_init_fn_reaches_the_loop(processes, kind):
    with pytest.raises(ZeroDivisionError, match="worker_init_fn"):
        list(DataLoader(kind(4), worker_init_fn=lambda _: 1 / 0, **processes))
    with pytest.raises(RuntimeError, match=r"SystemExit.*worker_init_fn"):
        list(DataLoader(kind(4), worker_init_fn=sys.exit, **processes))


def test_an_unpicklable_sample_is_named(processes):
    with pytest.raises(TypeError, match=r"pickle.*sending sample 1"):
        list(DataLoader(Calls(3, lambda i: threading.Lock() if i else 0), None, **processes))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loader_works_again_after_an_error(workers, persistent, tmp_path):
    def load(index):
        return index if index != 3 else int((tmp_path / "late").read_text())

    with DataLoader(Calls(6, load), 2, persistent_workers=persistent, **workers) as loader:
        with pytest.raises(FileNotFoundError):
            list(loader)
        (tmp_path / "late").write_text("3")
        assert lists(loader) == [[0, 1], [2, 3], [4, 5]]


def test_a_checkpoint_after_an_error_retries_that_batch():
    loader = DataLoader(Calls(6, failing({3}, OSError)), 2, num_workers=1)
    with pytest.raises(OSError, match="sample 3"):
        list(loader)
    mended = DataLoader(Calls(6), 2)
    mended.load_state_dict(loader.state_dict())
    assert lists(mended) == [[2, 3], [4, 5]]


def test_skipped_samples_are_left_out_and_listed(workers):
    dataset = Calls(8, failing({1, 4, 5}, lambda: OSError("truncated")))
    loader = DataLoader(dataset, 2, on_error="skip", **workers)
    assert lists(loader) == [[0], [2, 3], [6, 7]]
    assert "OSError: truncated" in str(loader.report())


def test_skipping_keeps_ranks_in_step_with_padding():
    dataset, steps, real = Calls(11, failing({0, 4, 5, 10}, OSError)), [], []
    for rank in range(2):
        loader = DataLoader(dataset, 2, shard=(rank, 2), on_error="skip", num_workers=1)
        batches = [batch[: len(batch) - loader.padding].tolist() for batch in loader]
        steps.append(len(batches))
        real += [index for batch in batches for index in batch]
    assert steps == [3, 3]
    assert sorted(real) == [1, 2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize(("length", "every"), [(5, 1), (100, 3), (10**9, 2)])
def test_skipping_gives_up_past_a_quarter(length, every):
    dataset = Calls(length, failing(range(0, length, every), OSError))
    with pytest.raises(RuntimeError, match=r"Gave up.*25%.*OSError"):
        list(DataLoader(dataset, 10, on_error="skip", num_workers=0))


def test_a_stream_skips_only_if_it_can_go_on():
    class Mapped:
        def __iter__(self):
            return map(failing({2}, OSError), range(5))

    assert lists(DataLoader(Mapped(), 2, on_error="skip", num_workers=1)) == [[0, 1], [3, 4]]
    with pytest.raises(OSError, match="sample 2"):
        list(DataLoader(Stream(5, failing({2}, OSError)), 2, on_error="skip", num_workers=1))


def test_assigning_a_setting_is_never_ignored_in_silence():
    loader = DataLoader(range(4), 2, num_workers=0)
    with pytest.raises(AttributeError, match="batch_size can't be assigned"):
        loader.batch_size = 4
    with pytest.warns(UserWarning, match="Assigning shuffle has no effect"):
        loader.shuffle = True
    assert lists(loader) == [[0, 1], [2, 3]]
