"""Describes the installed Stackwise: its modules, names, signatures, selectors and flags."""

import argparse
import importlib
import inspect
import pkgutil

import gin

import stackwise
from stackwise.cli.parser import make_parser
from stackwise.config import registry


def describe():
    """Returns the interface as plain data."""
    names = sorted(x.name for x in pkgutil.walk_packages(stackwise.__path__, "stackwise."))
    modules = [importlib.import_module(name) for name in ["stackwise", *names]]
    exports = {m.__name__: sorted(m.__all__) for m in modules if hasattr(m, "__all__")}
    definitions = {}
    for module in modules:
        for name, value in vars(module).items():
            is_exported = name in exports.get(module.__name__, ())
            is_error = inspect.isclass(value) and issubclass(value, Exception) and name[0] != "_"
            if (is_exported or is_error) and callable(value) and "stackwise" in value.__module__:
                definitions[f"{value.__module__}:{value.__name__}"] = members_of(value)
    registry.register_built_ins()
    return {
        "modules": {name: exports.get(name, []) for name in ["stackwise", *names]},
        "definitions": dict(sorted(definitions.items())),
        "selectors": selectors(),
        "commands": commands(),
    }


def members_of(value):
    """Returns the parameters of a function, or of a class's constructor and public methods."""
    if not inspect.isclass(value):
        return {"()": parameters_of(value)}
    members = {"bases": [x.__name__ for x in value.__mro__ if x.__module__ == "builtins"]}
    for name, member in inspect.getmembers(value):
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = parameters_of(member)
        elif isinstance(member, property):
            members[name] = "settable" if member.fset else "readable"
    return members


def parameters_of(function):
    """Returns texts such as 'rate=0.1', with '*' before the keyword-only ones."""
    texts = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            texts += ["*args", "*"] if p.kind is p.VAR_POSITIONAL else ["**kwargs"]
        elif not p.name.startswith("_"):
            texts.append(p.name if p.default is p.empty else f"{p.name}={_literal(p.default)}")
    return texts


def _literal(value):
    is_plain = value is None or isinstance(value, (bool, int, float, str, tuple))
    return repr(value) if is_plain else getattr(value, "__name__", "...")


def selectors():
    """Returns gin's selectors, each with the shortest name that the loader takes for it."""
    found = sorted(name for name, _ in gin.config._REGISTRY.items() if name.startswith("trax."))
    return {name: registry.short_name(name) for name in found}


def commands():
    """Returns, for each command, how each of its arguments parses."""
    (choice,) = [x for x in make_parser()._actions if isinstance(x, argparse._SubParsersAction)]
    found = {}
    for command, parser in choice.choices.items():
        positionals = [x for x in parser._actions if not x.option_strings]
        found[command] = {f"#{i}": _described(x) for i, x in enumerate(positionals)}
        found[command] |= {f: _described(x) for x in parser._actions for f in x.option_strings}
    return found


def _described(action):
    return [type(action).__name__, action.nargs, action.default, action.required]
