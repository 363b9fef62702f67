import pytest

from feedline._autotune.measures import Settings
from tests.report.runs import MIB, Script, loop, task

COMPUTING = task(0.04)
READING = task(0.04, cpu=0.002)
STARVED = loop(0.01, 0.01)
IN_TRAINER = STARVED._replace(blocked=0.001)

CASES = {
    "fed": ({}, task(), loop(0.1, 0.001), "step", "needs no change"),
    "decoding": ({}, COMPUTING, STARVED, "cpu", "cheaper decoding"),
    "storage": ({}, READING, STARVED, "storage", "faster storage"),
    "threads": ({"kind": "thread"}, READING, STARVED, "storage", "faster storage"),
    "collating": ({}, task(0.04, read=0.01, collate=0.03), STARVED, "collate", "fewer fields"),
    "fixed count": ({"workers": 2}, READING, STARVED, "storage", 'try num_workers="auto"'),
    "no core left": (
        {"workers": 2},
        task(0.04, cpu=0.02, runnable=0.02),
        STARVED,
        "cpu",
        "only more cores",
    ),
    "inline": (
        {"running": 0, "kind": "inline", "workers": 0},
        task(0.01),
        loop(0.01, 0.0101, blocked=0.0),
        "cpu",
        "count is fixed",
    ),
    "one lane": ({"running": 1, "lanes": 1}, task(0.02), STARVED, "lanes", "single lane"),
    "a drop-in's lane": (
        {"running": 1, "lanes": 1, "drop_in": True},
        task(0.02),
        STARVED,
        "lanes",
        "fixed num_workers",
    ),
    "as many fixed workers as lanes": (
        {"lanes": 2, "workers": 2},
        READING,
        STARVED,
        "lanes",
        "lanes= and num_workers",
    ),
    "no worker allowed": (
        {"running": 0, "kind": "inline", "max_workers": 0},
        task(0.01),
        loop(0.01, 0.0101, blocked=0.0),
        "cpu",
        "higher max_workers",
    ),
    "a drop-in's sampler": ({"drop_in": True}, task(), IN_TRAINER, "sampler", "if you have"),
    "workers without a lane": ({"running": 4, "lanes": 1}, task(0.02), STARVED, "lanes", "lane"),
    "lanes to spare": ({"lanes": 8}, READING, STARVED, "storage", "faster storage"),
    "device": ({}, task(), IN_TRAINER._replace(device=0.008), "device", "8 ms a batch"),
    "hand-over": ({}, task(), IN_TRAINER._replace(handover=0.008), "handover", "unpacking"),
    "sampler": ({}, task(), IN_TRAINER, "sampler", "larger batches"),
    "shallow": ({"prefetch_factor": 1}, task(), STARVED, "prefetch", "larger prefetch_factor"),
    "idle for no clear reason": ({}, task(), STARVED, "unknown", "cause is unclear"),
}


@pytest.mark.parametrize(("setup", "work", "turn", "name", "words"), CASES.values(), ids=CASES)
def test_it_names_the_bottleneck_and_what_would_help(setup, work, turn, name, words):
    report = Script(**setup).play(100, work, turn).report()
    assert report.bottleneck == name
    assert words.lower() in report.advice.lower()
    assert report.advice.endswith(".")
    assert ";" not in report.advice


@pytest.mark.parametrize("limit", ["cores", "memory_limit", "max_workers", "they were no faster"])
def test_it_passes_on_what_stops_the_tuner(limit):
    assert limit in Script().play(100, READING, STARVED).review(limit=limit).report().advice


def test_it_points_at_a_straggler():
    script = Script(running=8)
    for _ in range(10):
        script.play(12, task(0.001, slowest=(1e-4, 0)), loop(0.005))
        script.play(1, task(0.3, cpu=0.001, slowest=(0.3, 417)), loop(0.005, 0.2))
    report = script.report()
    assert report.bottleneck == "stragglers"
    assert "sample 417 took 300 ms" in report.advice


def test_a_straggler_from_long_ago_is_not_blamed():
    script = Script().play(1, task(0.3, slowest=(0.3, 417)), loop(0.01, 0.3))
    assert script.play(100, task(), STARVED).report().bottleneck == "unknown"


def test_inline_loading_is_not_taken_for_scheduling_once_workers_have_started():
    script = Script(running=0, kind="inline").play(100, READING, loop(0.01, 0.0401, blocked=0.0))
    script.recorder.decided(Settings("process", 4, 8, 1), "trying workers")
    assert script.play(2, READING, STARVED).report().bottleneck == "storage"


@pytest.mark.parametrize(
    ("persistent", "ignored", "first_wait", "is_advised"),
    [
        (False, False, 0.2, True),
        (True, False, 0.2, False),
        (False, True, 0.2, False),
        (False, False, 0.011, False),  # That is only the time to load the first batch.
    ],
)
def test_short_epochs_are_blamed_on_their_start(persistent, ignored, first_wait, is_advised):
    script = Script(persistent=persistent)
    script.recorder.context.ignores_persistence = ignored
    for epoch in range(10):
        script.recorder.begin_epoch(script.now, epoch)
        script.play(1, task(), loop(0.01, first_wait)).play(10, task(), loop())
    assert script.report().bottleneck == "startup"
    assert ("persistent_workers" in script.report().advice) == is_advised


def test_it_judges_the_present_rather_than_a_slow_beginning():
    report = Script().play(100, READING, STARVED).play(300, task(), loop()).report()
    assert report.wait_fraction == pytest.approx(0.2)
    assert report.bottleneck == "step"
    assert "now waits for data 0%" in report.advice


def test_it_says_when_lanes_leave_workers_idle():
    (note,) = Script(running=1, workers=4, lanes=1).report().to_dict()["notes"]
    assert "3 of the 4 requested workers idle" in note
    assert not Script(running=4, workers=4, lanes=4).report().to_dict()["notes"]


@pytest.mark.parametrize(
    ("readings", "batch", "growing"),
    [
        ([20, 60, 100, 140, 180], 0, True),
        ([20, 60, 100, 140, 20, 60], 0, True),  # new workers start small again
        ([20, 400, 400, 400, 400], 0, False),  # one allocation, such as a model
        ([20, 22, 24, 26, 28], 0, False),
        ([20, 60, 100, 140, 180], 40, False),  # room for large batches
    ],
)
def test_it_points_at_memory_that_grows_as_workers_read(readings, batch, growing):
    script = Script()
    for reading in readings:
        script.play(10, task(nbytes=batch * MIB), loop()).review(reading * MIB).review(None)
    assert ("private memory grew" in str(script.report())) == growing


def test_a_workers_imports_are_not_taken_for_growth():
    script = Script()
    for reading in (20, 60, 100, 140, 180):
        script.review(reading * MIB)
    script.play(10, task(), loop()).review(182 * MIB)
    assert not script.report().to_dict()["notes"]


@pytest.mark.parametrize(
    ("context", "work", "turn", "name", "words"),
    [
        ({"cores": 2}, COMPUTING, STARVED, "cpu", "only more cores"),
        ({"core_wait": 0.9}, task(), loop(0.1, 0.02, blocked=0), "step", "waits for a core"),
        ({"core_wait": 0.9}, READING, STARVED, "storage", "faster storage"),
        ({"rules_out_workers": True}, READING, STARVED, "storage", "only faster storage"),
        ({"has_collate_fn": True}, task(0.04, pack=0.05), STARVED, "collate", "fewer fields"),
        (
            {"copies_to": "pinned memory"},
            task(),
            IN_TRAINER._replace(device=0.008),
            "device",
            "your GPU as device=",
        ),
        ({"unreadable_device": "the TPU"}, READING, STARVED, "unknown", "whether the TPU sat idle"),
    ],
)
def test_the_machine_changes_what_the_timings_mean(context, work, turn, name, words):
    script = Script(workers=2).play(100, work, turn)
    vars(script.recorder.context).update(context)
    assert script.report().bottleneck == name
    assert words in script.report().advice
