import itertools
import json
import pickle
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.datasets import MixedDataset
from feedline.datasets._base import is_stream


def named(name, length):
    return [(name, index) for index in range(length)]


class Stream:
    def __init__(self, name, length):
        self.samples = named(name, length)

    def __iter__(self):
        return iter(self.samples)


class StatefulStream(Stream):
    at = 0

    def __iter__(self):
        for sample in self.samples[self.at :]:
            self.at += 1
            yield sample
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 9)), min_size=1, max_size=5))
def test_every_stretch_keeps_the_weights_and_no_sample_comes_early_twice(parts):
    weights = [weight for _, weight in parts]
    weights[0] += not any(weights)
    mixture = MixedDataset([named(n, size) for n, (size, _) in enumerate(parts)], weights)
    samples = []
    for epoch in range(4):
        mixture.set_epoch(epoch)
        samples += list(mixture)
    for name, (size, _) in enumerate(parts):
        counts = itertools.accumulate(source == name for source, _ in samples)
        share = weights[name] / sum(weights)
        assert all(abs(count - share * n) < len(parts) for n, count in enumerate(counts, 1))
        own = [index for source, index in samples if source == name]
        laps = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(lap)) == len(lap) for lap in laps)


@pytest.mark.parametrize("weights", [(7, 2, 1), (0.7, 0.2, 0.1)])
def test_round_weights_give_exact_counts(weights):
    mixture = MixedDataset([named(name, 50) for name in "abc"], weights, length=1000)
    assert Counter(name for name, _ in mixture) == {"a": 700, "b": 200, "c": 100}


def test_part_of_a_sorted_dataset_has_all_its_classes():
    by_class = [label for label in range(10) for _ in range(1000)]
    assert set(MixedDataset([by_class], [1], length=30)) == set(range(10))


def test_streams_restart_until_each_has_been_read_through():
    mixture = MixedDataset([Stream("a", 2), Stream("b", 6), named("c", 3)], [2, 1, 1])
    assert is_stream(mixture)
    assert not hasattr(mixture, "state_dict")
    samples = list(mixture)
    assert samples == list(pickle.loads(pickle.dumps(mixture)))
    assert [sample for sample in samples if sample[0] == "b"] == named("b", 6)
    assert set(samples) == {*named("a", 2), *named("b", 6), *named("c", 3)}
    assert Counter(name for name, _ in samples[:24]) == {"a": 12, "b": 6, "c": 6}


def test_a_stream_that_cannot_restart_drops_out():
    mixture = MixedDataset([iter("ab"), Stream("x", 0), itertools.count()], [1, 1, 1], length=9)
    assert len(mixture) == 9
    assert sorted(map(str, mixture)) == [*"0123456ab"]


def hugging_face(name, length):
    import datasets

    return datasets.Dataset.from_dict({name: range(length)}).to_iterable_dataset()


@pytest.mark.parametrize("stream", [StatefulStream, hugging_face])
@pytest.mark.parametrize("length", [None, 11])
def test_a_mixture_of_stateful_streams_resumes_everywhere(stream, length):
    def build():
        parts = [stream("a", 2), named("b", 4), stream("c", 5)]
        parts.append(StatefulStream("nothing", 0))
        return MixedDataset(parts, [3, 1, 2, 1], length=length)

    original, samples, states = build(), [], []
    states.append(json.dumps(original.state_dict()))
    for sample in original:
        samples.append(sample)
        states.append(json.dumps(original.state_dict()))
    for done, state in enumerate(states):
        resumed = build()
        resumed.load_state_dict(json.loads(state))
        first, again = list(itertools.islice(resumed, done < len(samples))), build()
        again.load_state_dict(resumed.state_dict())
        assert first + list(again) == samples[done:]
        assert list(again) == list(original) == samples


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        (["a", "b"], [1], "1 weights for 2 datasets"),
        (["a", "b"], [2, -1], "not negative"),
        (["a", "b"], [0, 0], "not all zero"),
        (["a", "b"], [1, float("nan")], "finite"),
        (["a", "b"], None, "list of numbers"),
        (["a", ""], [1, 1], r"datasets\[1\] is empty"),
        (["a", 5], [1, 1], r"datasets\[1\], a int"),
    ],
)
def test_wrong_arguments_are_named(datasets, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MixedDataset(datasets, weights)
