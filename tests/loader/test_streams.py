import io
import itertools
import json
import random
import tarfile

import numpy as np
import pytest

from feedline import DataLoader, get_worker_info
from tests.support import StatefulStream, Stream, augmented, frozen, lists


def flat(loader):
    return [value for batch in lists(loader) for value in batch]


def test_a_stream_unaware_of_workers_is_not_duplicated(workers):
    class Plain:
        def __iter__(self):
            return iter(range(7))

    assert flat(DataLoader(Plain(), 2, **workers)) == list(range(7))


def test_lanes_take_turns_until_each_ends(workers):
    expected = [[0, 3], [1, 4], [2, 5], [6, 9], [7, 10], [8, 11], [12]]
    with DataLoader(Stream(13), 2, lanes=3, persistent_workers=True, **workers) as loader:
        assert [lists(loader), lists(loader)] == [expected, expected]


def test_each_lane_has_its_own_dataset_and_worker_init_fn(workers):
    class Told:
        def __iter__(self):
            while self.todo:
                yield self.todo.pop()

    def init(lane):
        get_worker_info().dataset.todo = [lane] * 2

    assert flat(DataLoader(Told(), lanes=3, worker_init_fn=init, **workers)) == [0, 1, 2] * 2


@pytest.mark.parametrize("how", [{"num_workers": 0}, {"num_workers": 2}, {"worker_mode": "thread"}])
def test_torch_and_paddle_show_the_lane(how):
    import paddle
    import torch

    def lanes(_):
        infos = torch.utils.data.get_worker_info(), paddle.io.get_worker_info()
        return [(info.id, info.num_workers) for info in infos]

    assert list(DataLoader(Stream(6, lanes), None, lanes=3, **how)) == [
        [(lane, 3)] * 2 for lane in (0, 1, 2) * 2
    ]
    assert torch.utils.data.get_worker_info() is paddle.io.get_worker_info() is None


def test_lanes_that_shuffle_files_with_a_held_generator_agree():
    class Files:
        shuffler = None

        def __iter__(self):
            info, files = get_worker_info(), list(range(30))
            self.shuffler.shuffle(files)
            return iter(files[info.id :: info.num_workers])

    dataset = Files()
    dataset.shuffler = random.Random(0)
    loader = DataLoader(dataset, 4, lanes=3, num_workers=2)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_an_iterator_is_read_once_and_inline():
    loader = DataLoader(iter(range(5)), 2)
    assert [flat(loader), flat(loader)] == [[0, 1, 2, 3, 4], []]
    assert "iterator" in str(loader.report())


def test_len_is_given_only_where_it_is_certain():
    class Sized(Stream):
        def __len__(self):
            return self.length

    assert len(DataLoader(Sized(7), 2)) == 4
    assert len(DataLoader(Sized(7), 2, drop_last=True, shard=(0, 2))) == 1
    for loader in (DataLoader(Sized(7), 2, lanes=2), DataLoader(Stream(7))):
        with pytest.raises(TypeError, match="steps_per_epoch"):
            len(loader)


def test_the_shuffle_buffer_loses_nothing_and_stays_local():
    loader = DataLoader(Stream(200), 7, shuffle=True, shuffle_buffer=10, num_workers=1)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == list(range(200))
    assert first not in (second, sorted(first))
    assert all(value < place + 10 for place, value in enumerate(first))


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("length", [1, 2, 11, 12, 25])
def test_ranks_split_a_stream_that_shuffles_itself(length, lanes):
    class Shuffled(Stream):
        def __iter__(self):
            return iter(np.random.permutation(list(super().__iter__())))

    seen, sizes = [], []
    for rank in range(3):
        loader = DataLoader(Shuffled(length), 2, shard=(rank, 3), lanes=lanes, num_workers=0)
        sizes.append([])
        for batch in loader:
            sizes[-1].append(len(batch))
            seen += batch[: len(batch) - loader.padding].tolist()
    assert sorted(seen) == list(range(length))
    assert sizes[1:] == sizes[:1] * 2


def test_steps_per_epoch_cuts_or_restarts_a_stream(workers):
    assert flat(DataLoader(Stream(10**9), 2, steps_per_epoch=2, **workers)) == [0, 1, 2, 3]
    assert flat(DataLoader(Stream(3), 2, steps_per_epoch=5, **workers)) == [0, 1, 2, 0, 1, 2, 0, 1]
    with pytest.raises(ValueError, match="ran out after 0 of steps_per_epoch=2"):
        list(DataLoader(Stream(0), steps_per_epoch=2, **workers))


@pytest.mark.filterwarnings("ignore:The stream")
@pytest.mark.parametrize("kind", [Stream, StatefulStream])
@pytest.mark.parametrize(
    "options", [{}, {"lanes": 3}, {"lanes": 2, "steps_per_epoch": 9}, {"shuffle": True}], ids=str
)
def test_a_stream_resumes_at_every_batch(kind, options):
    def make(count):
        return DataLoader(kind(13, augmented), 2, seed=1, num_workers=count, **options)

    loader, batches = make(2), []
    states = [loader.state_dict()]
    for batch in loader:
        batches.append(frozen(batch))
        states.append(loader.state_dict())
    following = list(map(frozen, loader))
    for done, state in enumerate(states):
        resumed = make(done % 2)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert list(map(frozen, resumed)) == batches[done:]
        assert list(map(frozen, resumed)) == following


def test_only_a_stream_without_state_is_replayed():
    def resume(kind):
        read = []
        loader = DataLoader(kind(9, lambda i: read.append(i) or i), 3, num_workers=0)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        read.clear()
        assert flat(loader) == [3, 4, 5, 6, 7, 8]
        return read

    assert resume(StatefulStream) == [3, 4, 5, 6, 7, 8]
    with pytest.warns(UserWarning, match="replayed"):
        assert resume(Stream) == list(range(9))


def test_hugging_face_streams_divide_themselves_once():
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(8)

    def ids(dataset, **options):
        return [int(i) for batch in DataLoader(dataset, 4, **options) for i in batch["id"]]

    shuffled = stream.shuffle(seed=1, buffer_size=5)
    assert ids(shuffled, num_workers=0) == ids(shuffled, num_workers=2)
    assert sorted(ids(shuffled)) == list(range(48))
    for part in (lambda _: stream, lambda rank: split_dataset_by_node(stream, rank, 2)):
        shares = [ids(part(rank), shard=(rank, 2), num_workers=0) for rank in range(2)]
        assert sorted(itertools.chain(*shares)) == list(range(48))


def test_webdataset_streams_divide_themselves_once(tmp_path, monkeypatch):
    import webdataset

    urls = [str(tmp_path / f"{shard}.tar") for shard in range(6)]
    for shard, url in enumerate(urls):
        with tarfile.open(url, "w") as tar:
            for number in range(shard * 5, shard * 5 + 5):
                member = tarfile.TarInfo(f"{number:02}.txt")
                tar.addfile(member, io.BytesIO())

    def keys(options, **settings):
        stream = webdataset.WebDataset(urls, shardshuffle=False, **settings)
        return [int(key) for batch in DataLoader(stream, 4, **options) for key in batch["__key__"]]

    assert keys({"num_workers": 0}) == keys({"num_workers": 3})
    assert sorted(keys({})) == list(range(30))
    shares = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        shares += keys({"shard": "auto"}, nodesplitter=webdataset.split_by_node)
    assert sorted(shares) == list(range(30))
