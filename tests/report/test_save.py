import json
import re
import time
from collections import defaultdict
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline._autotune.measures import Choices, Settings
from feedline._report import Recorder
from tests.report.runs import MIB, Script, loop, task


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)


def saved(report, path):
    report.save(path)
    return Page(path) if path.suffix == ".html" else json.loads(path.read_text())


def test_the_page_plots_the_run_and_needs_no_other_file(tmp_path):
    script = Script().review(30 * MIB).play(100, task(0.08), loop(0.01, 0.03))
    report = script.play(100, task(), loop(0.01)).report()
    page = saved(report, tmp_path / "run.html")
    assert page.tags.count("svg") == 4
    assert report.advice in page.texts
    assert {"75% at 0 s", "800 at 0 s", "2 at 0 s", "30 at 0 s"} <= set(page.texts)
    assert any(text.startswith("3,200 at 4.") for text in page.texts)
    assert not page.attributes & {"src", "href"}
    assert not {"script", "link"} & set(page.tags)


def test_a_pause_between_epochs_is_a_gap_in_the_plot(tmp_path):
    script = Script().play(101, task(), loop(0.01))
    script.now += 10
    script.recorder.begin_epoch(script.now, 1)
    page = saved(script.play(100, task(), loop(0.02)).report(), tmp_path / "run.html")
    rates = {text.split(" at ")[0] for text in page.texts if re.match(r"\d,\d+ at ", text)}
    assert rates == {"3,200", "1,600"}  # and no point that blends the two
    assert "1,600 at 11 s" in page.texts


def test_users_text_stays_text(tmp_path):
    text = '</title></td><script src="x">&amp;'
    script = Script().play(10, task(slowest=(1.0, text)), loop(0.01, 0.1)).review(limit=text)
    script.recorder.decided(Settings("process", 3, 6, 1), text)
    script.recorder.fault(text)
    script.recorder.skipped(text, "bad name \udcff " + text)
    page = saved(script.report(), tmp_path / "run.html")
    assert "script" not in page.tags
    assert text in page.texts


@pytest.mark.parametrize("name", ["run.html", "run.trace.json", "run.json"])
def test_it_saves_before_any_batch(tmp_path, name):
    Recorder(Choices(kinds=("inline",))).report().save(str(tmp_path / name))
    assert (tmp_path / name).stat().st_size > 50


def test_plain_json_is_the_dict(tmp_path):
    report = Script().play(3, task(), loop()).report()
    assert saved(report, tmp_path / "run.json") == report.to_dict()


def test_an_unknown_ending_is_refused_before_writing(tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.trace\.json or \.json"):
        Script().report().save(tmp_path / "run.pdf")
    assert not list(tmp_path.iterdir())


def test_the_trace_shows_each_task_on_its_workers_track(tmp_path):
    script = Script().play(4, task(0.02), loop(0.01, 0.01))
    script.recorder.fault("worker 1 died")
    events = saved(script.report(), tmp_path / "run.trace.json")["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}

    def slices(name):
        return [(tracks[e["tid"]], e["ts"], e["dur"]) for e in events if e["name"] == name]

    assert slices("task") == [(f"worker {n % 2}", 20_000 * n, 20_000) for n in range(4)]
    assert slices("collate")[0] == ("worker 0", 18_000, 2_000)
    assert slices("wait")[1] == ("training loop", 20_000, 10_000)
    assert {each["name"] for each in events if each["ph"] == "C"} == {
        "waiting",
        "throughput",
        "workers",
    }
    assert [e["args"]["message"] for e in events if e["name"] == "fault"] == ["worker 1 died"]


seconds = st.just(0.0) | st.floats(1e-7, 1e4)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(seconds, seconds, seconds, seconds), max_size=20))
def test_any_run_can_be_drawn_and_its_slices_nest(tmp_path_factory, turns):
    folder = tmp_path_factory.mktemp("saved")
    script = Script()
    for wall, read, step, wait in turns:
        script.play(2, task(wall, read=read), loop(step, wait, handover=read))
    report = script.report()
    assert report.advice in saved(report, folder / "run.html").texts
    open_until = defaultdict(list)
    for event in saved(report, folder / "run.trace.json")["traceEvents"]:
        assert event["ts"] >= 0
        if event["ph"] == "X":
            ends = [end for end in open_until[event["tid"]] if end > event["ts"]]
            assert all(event["ts"] <= event["ts"] + event["dur"] <= end for end in ends)
            open_until[event["tid"]] = [*ends, event["ts"] + event["dur"]]


def test_workers_are_plotted_after_early_decisions_are_forgotten(tmp_path, monkeypatch):
    script = Script(running=7).play(2000, task(), loop())
    monkeypatch.setattr(time, "perf_counter", lambda: script.now)
    for _ in range(1500):
        script.recorder.decided(Settings("process", 3, 6, 1), "again")
        script.play(1, task(), loop())
    page = saved(script.report(), tmp_path / "run.html")
    assert "7 at 0 s" in page.texts
    assert "Decisions, latest first (1,000 of 1,501)" in page.texts
