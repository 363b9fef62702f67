import pytest

import feedline
from feedline._tune import config


@pytest.fixture(autouse=True)
def _unset(monkeypatch):
    monkeypatch.setattr(config, "_configured", None)
    monkeypatch.delenv("FEEDLINE_AUTOTUNE", raising=False)


def test_it_is_off_until_turned_on():
    assert config.subset_steps() is None
    feedline.set_autotune_config(True)
    assert config.subset_steps() == 500
    feedline.set_autotune_config(True, tuning_steps=20)
    assert config.subset_steps() == 20


@pytest.mark.parametrize(("value", "steps"), [("1", 500), (" True", 500), ("0", None), ("", None)])
def test_the_environment_switches_it(monkeypatch, value, steps):
    monkeypatch.setenv("FEEDLINE_AUTOTUNE", value)
    assert config.subset_steps() == steps


def test_a_call_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("FEEDLINE_AUTOTUNE", "1")
    feedline.set_autotune_config(False)
    assert config.subset_steps() is None


def test_a_misspelt_variable_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("FEEDLINE_AUTOTUNE", "ture")
    with pytest.raises(ValueError, match=r"FEEDLINE_AUTOTUNE.*'ture'"):
        config.subset_steps()


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        (("false",), TypeError, "use_autotune"),
        ((True, 0), ValueError, "tuning_steps"),
        ((True, 2.5), TypeError, "tuning_steps"),
    ],
)
def test_bad_arguments_are_named(arguments, error, name):
    with pytest.raises(error, match=name):
        feedline.set_autotune_config(*arguments)
    assert config.subset_steps() is None
