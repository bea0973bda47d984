"""Compares Stackwise with the list of Trax's public names."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import gin
import pytest

from stackwise.compat import unsupported
from stackwise.config import registry

API = (Path(__file__).parents[1] / "fixtures" / "trax" / "api.txt").read_text(encoding="utf-8")
# The tables behind Trax's backends. What they export is checked under `trax.fastmath`.
INTERNAL = ("trax.fastmath.jax", "trax.fastmath.numpy", "trax.fastmath.tf", "trax.trax2keras")


def definitions():
    for section in API.split("\n## ")[1:]:
        module, _, body = section.partition("\n")
        for text in re.findall(r"^(?:def|class|const|enum|object) .*(?:\n    .*)*", body, re.M):
            name = re.match(r"\w+ (\w+)", text)[1]
            paths = re.findall(r"\[export (\S+)\]", text) + [f"{module}.{name}"] * (
                module not in INTERNAL
            )
            # The layer of this name has won over the function of relative attention.
            if paths and (name, module[-13:]) != ("DotProductAttention", "rel_attention"):
                yield pytest.param(paths, text, id=f"{module}.{name}")


def find(path):
    module, _, name = path.replace("trax", "stackwise", 1).rpartition(".")
    return getattr(importlib.import_module(module), name)


def parameters_in(line):
    """Returns each named parameter with its default if that is a literal, and else with `...`."""
    listed = re.sub(r"<.*?>", "...", line[line.index("(") :].split("  [")[0])
    arguments = ast.parse(f"def f{listed}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(
        arguments.args + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
    )
    return {
        argument.arg: default.value if isinstance(default, ast.Constant) else ...
        for argument, default in pairs
    }, len(arguments.args)


def assert_takes_the_same(function, line):
    theirs, n_positional = parameters_in(line)
    ours = dict(inspect.signature(function).parameters)
    ours.pop("self", None)
    if not theirs and "*args" in line:
        return
    assert list(ours)[:n_positional] == list(theirs)[:n_positional]
    for name, default in theirs.items():
        assert name in ours
        assert default is ... or ours[name].default == default, name


@pytest.mark.parametrize(("paths", "text"), list(definitions()))
def test_a_name_is_as_in_trax_or_is_known_to_be_missing(paths, text):
    values, name = [find(path) for path in paths], paths[0].rpartition(".")[2]
    first_line, *members = text.split("\n    ")
    if unsupported.is_listed(name):
        for value in values:
            with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
                value()
        return

    value = values[0]
    assert all(other is value for other in values)
    if first_line.startswith("const"):
        assert value == ast.literal_eval(first_line.partition(" = ")[2].split("  [")[0])
    if first_line.startswith(("def", "class")) and "[bases tuple]" not in first_line:
        assert_takes_the_same(value, first_line)
    for member in members:
        kind, member_name = re.match(r"(\w+) (\w+)", member).groups()
        found = getattr(value() if name == "RandomBackend" else value, member_name)
        if kind == "method":
            assert_takes_the_same(found, member)
    registry.register_built_ins()
    registry.register_lazy_parts()
    for selector in re.findall(r"\[gin ([\w.]+)", first_line):
        assert selector in gin.config._REGISTRY


@pytest.mark.parametrize(
    ("package", "names"), re.findall(r"## package (\S+)\nsubmodule attributes: (.*)", API)
)
def test_submodules_are_attributes(package, names):
    for name in re.sub(r"\(.*?\)", "", names).split():
        assert inspect.ismodule(find(f"{package}.{name}"))
