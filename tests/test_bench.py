"""The benchmark harness must not be fooled. Nothing here asserts a speed."""

import json

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import publish, search
from bench.consumer import Result, WrongBatchesError, batch_rate, consume
from bench.contenders import stack
from bench.race import finalists, rates_table, targets_table
from bench.trial import Trial, TrialError, interleave, medians
from bench.workloads import Tiny, Workload

BRIEF = {"warmup": 0.02, "seconds": 0.05}
DATASET = Tiny(256)


class Loader:
    """An honest loader, but for `spoil`, which may change each epoch's batches."""

    def __init__(self, spoil=lambda batches: batches, order=None):
        self.spoil = spoil
        self.order = order or np.random.default_rng(0).permutation

    def __iter__(self):
        rows = self.order(len(DATASET)).reshape(-1, 32).tolist()
        return iter(self.spoil([stack([DATASET[index] for index in row]) for row in rows]))


def time_loader(loader):
    return consume(loader, DATASET, Workload(Tiny, 32, **BRIEF), workers=4)


def test_an_honest_loader_gets_a_rate():
    assert time_loader(Loader()).rate > 0


@pytest.mark.parametrize(
    ("loader", "complaint"),
    [
        (Loader(lambda batches: batches[:-1]), "224 of 256 samples"),
        (Loader(lambda batches: [batches[0]] * len(batches)), "repeats samples"),
        (Loader(lambda batches: [[x * 0, y] for x, y in batches]), "isn't sample"),
        (Loader(lambda batches: [[x[:1], y] for x, y in batches]), "doesn't hold 32"),
        (Loader(lambda batches: []), "was empty"),
        (Loader(order=np.arange), "isn't shuffled"),
        (Loader(order=lambda n: np.random.default_rng(0).permutation(n)), "same order"),
    ],
)
def test_a_loader_that_cuts_corners_gets_no_rate(loader, complaint):
    with pytest.raises(WrongBatchesError, match=complaint):
        time_loader(loader)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(burst=st.integers(1, 64), opens=st.floats(0, 0.99), closes=st.floats(0, 0.99))
def test_the_rate_is_the_same_wherever_the_window_cuts_a_burst(burst, opens, closes):
    # Every 0.3 s, `burst` batches arrive almost together.
    arrivals = [0.3 * turn + 1e-5 * place for turn in range(12) for place in range(burst)]
    warm, end = int((4 + opens) * burst) + 1, int((11 + closes) * burst) + 1
    assert batch_rate(arrivals[:end], warm) == pytest.approx(burst / 0.3)


@pytest.mark.parametrize("peak", [1, 2, 3, 4, 6, 16, 24, 64])
def test_climbing_finds_the_peak_and_stops_soon_after(peak):
    asked = []

    def rate(count):
        asked.append(count)
        return min(count / peak, (peak / count) ** 0.7)

    assert search.climb(rate) == peak
    assert max(asked) <= min(4 * peak, 128)
    assert search.climb(rate, start=16) == peak


def test_search_covers_kinds_of_worker_and_persistence():
    def rate(options, runs):
        count = options["num_workers"]
        bonus = 2 * options.get("threads", False) + (not options.get("persistent_workers"))
        return (1 + bonus) * min(count, 8) / (1 + count / 20)

    best = search.search(search.PEERS["grain"], rate)
    assert best == {"num_workers": 8, "threads": True, "persistent_workers": False}


def test_a_stored_search_is_reused_only_on_as_many_cores(tmp_path, monkeypatch):
    path = tmp_path / "settings.json"
    with monkeypatch.context() as patch:
        patch.setattr(Trial, "run", lambda trial: Result(100 / (1 + trial.options["num_workers"])))
        assert search.Settings(path).best("tiny", "torch") == {"num_workers": 0}
    assert search.Settings(path, budget=-1).best("tiny", "torch") == {"num_workers": 0}

    path.write_text(json.dumps({**json.loads(path.read_text()), "cores": 0}))
    with pytest.raises(search.OutOfTimeError):
        search.Settings(path, budget=-1).best("tiny", "torch")


def test_runs_take_turns_and_give_medians(monkeypatch):
    order, rates = [], iter([1, 20, 90, 2, 9, 10])

    def run(trial):
        order.append(trial.contender)
        return Result(next(rates))

    monkeypatch.setattr(Trial, "run", run)
    results = medians(interleave({name: Trial("tiny", name) for name in "ab"}, runs=3))
    assert "".join(order) == "abbaab"
    assert (results["a"].rate, results["b"].rate) == (2, 20)


@pytest.mark.parametrize(("rate", "verdict"), [(1000, "met"), (990, "missed")])
def test_a_target_is_met_only_in_full_and_shows_its_spread(rate, verdict):
    ours = [Result(each) for each in (500, rate, 2000)]
    row = {"feedline": ours, "torch": [Result(10)], "grain": [Result(1000, workers=3)] * 3}
    measured = f"| {rate / 1000:.2f} (0.50 to 2.00) times grain | {verdict} |"
    assert measured in targets_table({"text": row})
    assert "| 0.9 of the ceiling |  | not run |" in targets_table({"text": row})
    assert "| grain | 1,000 (3) |" in rates_table({"text": row})


@pytest.mark.parametrize(
    ("contender", "options"),
    [("ceiling", {}), ("torch", {"num_workers": 2, "persistent_workers": True})],
)
def test_a_real_trial_gives_a_rate_and_leaves_no_process(contender, options):
    result = Trial("short", contender, options, BRIEF).run()
    assert result.rate > 0
    assert len(result.pids) >= options.get("num_workers", 0)
    left = [process for process in psutil.process_iter() if process.pid in result.pids]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_failed_trial_shows_why():
    with pytest.raises(TrialError, match="'nobody' is neither"):
        Trial("short", "nobody").run()


def test_publishing_replaces_only_the_named_benchmarks_tables():
    page = "<!-- bench.a -w x -->\nold\n<!-- end -->\ntext\n<!-- bench.b -->\nkept\n<!-- end -->\n"
    assert publish.fill(page, {"a"}, "ran {}\n".format) == page.replace("old", "ran bench.a -w x")


def test_the_finalists_are_all_that_could_decide_a_verdict():
    rates = {"feedline": 1, "torch": 70, "grain": 90, "spdl": 100, "torch-numpy": 300, "ceiling": 9}
    results = {name: [Result(rate)] for name, rate in rates.items()}
    assert finalists(results) == ["feedline", "grain", "spdl", "ceiling"]
