"""Every module, name, signature, gin selector and flag of release 11cc20f still works."""

import importlib
import json

import gin
import pytest
from release import interface
from release.programs import FIXTURES

from stackwise.config import registry

RELEASED = json.loads((FIXTURES / "interface.json").read_text(encoding="utf-8"))


def imported(name):
    if "tensorflow_backend" in name:
        pytest.importorskip("tensorflow")
    return importlib.import_module(name)


@pytest.mark.parametrize(("name", "exports"), RELEASED["modules"].items(), ids=RELEASED["modules"])
def test_a_module_imports_and_has_its_exported_names(name, exports):
    module = imported(name)
    assert [export for export in exports if not hasattr(module, export)] == []
    assert set(exports) <= set(getattr(module, "__all__", exports))


def breaks(old, new):
    """Says how a call that suited the old parameters could fail, or mean something else."""

    def divided(parameters):
        n_positional = parameters.index("*") if "*" in parameters else len(parameters)
        return parameters[:n_positional], set(parameters[n_positional + 1 :])

    (old_positional, old_keywords), (positional, keywords) = divided(old), divided(new)
    if positional != old_positional:
        return f"it took {old_positional} by position, and now takes {positional}"
    if lost := old_keywords - keywords:
        return f"it has lost or changed {lost}"
    if required := [x for x in keywords - old_keywords if "=" not in x and x != "**kwargs"]:
        return f"it now requires {required}"
    return None


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (["x", "n=1", "*", "a=0", "b=None"], False),
        (["x", "n=1", "b=None", "*", "a=0"], True),
        (["x", "n=2", "*", "a=0"], True),
        (["y", "n=1", "*", "a=0"], True),
        (["x", "n=1"], True),
        (["x", "n=1", "*", "a=0", "b"], True),
    ],
)
def test_only_a_new_optional_keyword_is_no_break(new, is_broken):
    assert bool(breaks(["x", "n=1", "*", "a=0"], new)) == is_broken


@pytest.mark.parametrize("place", RELEASED["definitions"])
def test_a_definition_is_where_pickles_look_and_takes_the_same_arguments(place):
    module, name = place.split(":")
    members = interface.members_of(getattr(imported(module), name))
    for member, old in RELEASED["definitions"][place].items():
        new = members[member]
        if member == "bases":
            assert set(old) <= set(new)
        elif isinstance(old, str):
            assert new in (old, "settable"), member
        else:
            assert breaks(old, new) is None, member


def test_gin_selectors_and_their_short_names_mean_the_same(monkeypatch):
    registry.register_built_ins()
    stock = gin.selector_map.SelectorMap()  # Without what other tests have registered.
    for selector, entry in gin.config._REGISTRY.items():
        if selector.startswith(("trax.", "gin.")):
            stock[selector] = entry
    monkeypatch.setattr(gin.config, "_REGISTRY", stock)
    for selector, short_name in RELEASED["selectors"].items():
        assert registry.full_selector(selector) == registry.full_selector(short_name) == selector


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_parses_its_flags_as_before(command):
    old, new = RELEASED["commands"][command], interface.commands()[command]
    for flag, (*parsing, was_required) in old.items():
        assert new[flag][:-1] == parsing, flag
        assert was_required or not new[flag][-1], flag
    assert [flag for flag in new.keys() - old.keys() if new[flag][-1]] == []
