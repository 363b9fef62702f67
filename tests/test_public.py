"""The public surface, against `public.txt`. Names and arguments may be added, and never changed."""

import argparse
import importlib
import inspect
import pkgutil
import re

import pytest

from feedline import DataLoader
from feedline._api.keywords import ForJax, ForTune
from feedline._cli import index, tune
from feedline._random.context import WorkerInfo
from feedline._report import Report
from feedline._tune.result import Candidate, Tuning
from tests.support import ROOT

PACKAGES = ["samplers", "datasets", "images", "torch", "paddle", "jax", "remote"]
MODULES = ["feedline", *(f"feedline.{package}" for package in PACKAGES)]
DROP_INS = ["feedline.torch.DataLoader", "feedline.paddle.DataLoader"]
RETURNED = [Report, Tuning, Candidate, WorkerInfo]


def exported(module):
    module = importlib.import_module(module)
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def members(kind):
    """Those that feedline defines, rather than a framework's base class."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("feedline")]
    found = {name: None for base in ours for name in inspect.get_annotations(base)}
    found |= {name: value for base in ours for name, value in vars(base).items()}
    return {name: value for name, value in found.items() if not name.startswith("_")}


def signature(function):
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        function = function.__init__
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public_names():
    return {f"{m}.{name}": value for m in MODULES for name, value in exported(m).items()}


def everything():
    for name, value in (public_names() | {kind.__name__: kind for kind in RETURNED}).items():
        yield name, value
        if not inspect.isfunction(value):
            kind = value if inspect.isclass(value) else type(value)
            yield from ((f"{name}.{part}", member) for part, member in members(kind).items())


def surface():
    for name, value in everything():
        is_made_by_users = callable(value) and value not in RETURNED
        yield name + (signature(value) if is_made_by_users else "")
    for command in (index, tune):
        parser = command.add_parser(argparse.ArgumentParser(prog="feedline").add_subparsers())
        for action in parser._actions:
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest}"


def test_names_and_signatures_are_as_released():
    assert sorted(surface()) == (ROOT / "tests/public.txt").read_text().splitlines()


def test_every_class_function_and_method_has_a_docstring():
    assert not [name for name, it in everything() if callable(it) and not inspect.getdoc(it)]


def test_every_argument_is_described_and_every_name_has_an_example():
    faults = []
    for name, value in public_names().items():
        described = inspect.getdoc(value)
        if ">>>" not in described:
            faults.append(f"{name} has no example")
        is_made_by_users = value not in RETURNED
        for argument in inspect.signature(value).parameters if is_made_by_users else ():
            # The drop-ins leave the arguments of the other loaders to those loaders' own pages.
            is_shared = name in DROP_INS and argument in inspect.signature(DataLoader).parameters
            if not (is_shared or re.search(rf"^ +\**{argument}:", described, re.MULTILINE)):
                faults.append(f"{name} doesn't describe {argument}")
    assert not faults


def test_the_reference_shows_exactly_the_public_names():
    pages = "\n".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    shown = [name for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE) if "._" not in name]
    assert sorted(shown) == sorted(public_names())


@pytest.mark.parametrize(
    ("function", "passed_on", "refused"),
    [
        ("feedline.jax:DataLoader", ForJax, {"framework"}),
        ("feedline:tune", ForTune, {"num_workers", "executor"}),
    ],
)
def test_editors_see_every_option_that_is_passed_on(function, passed_on, refused):
    own = inspect.signature(pkgutil.resolve_name(function)).parameters
    every = inspect.signature(DataLoader).parameters
    assert set(passed_on.__annotations__) == every.keys() - own.keys() - refused
