"""Loads gin files: checks every statement, and only then binds."""

import importlib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin

from stackwise.compat.hooks import gin_may_skip_import
from stackwise.config import registry
from stackwise.config.locations import LocatedReference, loaded_bindings
from stackwise.config.registry import BindingKey
from stackwise.config.statements import (
    Assignment,
    Import,
    Macro,
    Reference,
    read_config,
    read_text,
    shipped_configs,
)
from stackwise.errors import ConfigError

__all__ = ["load_config", "shipped_configs"]


def load_config(
    *configs: str | os.PathLike[str], bindings: Sequence[str] = (), allow_imports: bool = True
) -> None:
    """Adds gin files, and then single `bindings`, to gin's configuration; later ones win.

    Names may start with `stackwise.` or `trax.`. Includes and imports are looked up beside the
    file that has them and in the current folder. Gin files are then looked up as gin does, in its
    search paths, in packages and with its file readers, and last among the shipped configs.

    Args:
        configs: Paths of gin files, or names of shipped ones.
        bindings: Statements such as `'train.steps = 100'`.
        allow_imports: Whether configs may import modules other than Stackwise's, or include files
            from packages. Both run them.

    Raises:
        ConfigError: For the first mistake. Nothing has been bound then.
    """
    if isinstance(bindings, str):
        bindings = [bindings]
    sources = [read_config(x, allow_imports=allow_imports) for x in configs]
    sources += [read_text(x, f"<{x}>", Path(), allow_imports=allow_imports) for x in bindings]

    registry.register_built_ins()  # So that a config needs no `import` for them.
    imports, assignments = [], []
    for statement in itertools.chain(*sources):
        if not isinstance(statement, Import):
            assignments.append(statement)
        elif not gin_may_skip_import(statement.module):
            _import(statement, allow_imports)  # At once, since it may tell gin where includes are.
            imports.append(statement)

    keys = [_key_of(assignment) for assignment in assignments]
    bound = [key for key, _ in registry.bindings()]
    macros = {key.scope for key in keys + bound if key.selector == registry.MACRO}
    values = [_resolve(assignment.value, macros) for assignment in assignments]

    # Gin notes these imports, and repeats them in the configuration that a run saves.
    gin.parse_config([f"import {item.module}" for item in imports if not _is_built_in(item)])
    for assignment, key, value in zip(assignments, keys, values, strict=True):
        gin.bind_parameter(tuple(key), value)
        loaded_bindings[key] = (assignment.line, value)


def _is_built_in(statement: Import) -> bool:
    return statement.module.partition(".")[0] in ("stackwise", "trax")


def _import(statement: Import, allow_imports: bool) -> None:
    module, line = statement.module, statement.line
    if module.startswith("__gin__"):
        raise ConfigError(
            f"{line}: dynamic registration is not supported. Remove this line, and decorate your "
            "own functions with `gin.configurable`."
        )
    if _is_built_in(statement):
        module = ".".join(["stackwise", *module.split(".")[1:]])
    elif not allow_imports:
        raise ConfigError(
            f"{line}: importing '{module}' would run its code. If you trust it, pass "
            "--allow-imports (in Python, `allow_imports=True`)."
        )
    folders = [str(statement.folder.resolve()), str(Path.cwd())]
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path += added
    try:
        importlib.import_module(module)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            problem += ". Put it beside the config, in the current folder, or on PYTHONPATH."
        raise ConfigError(f"{line}: cannot import '{statement.module}': {problem}") from error
    finally:
        for folder in added:
            sys.path.remove(folder)


def _key_of(assignment: Assignment) -> BindingKey:
    """Returns the gin key that an assignment binds, or raises a `ConfigError` with its line."""
    scope, name = assignment.scope, assignment.name
    if not assignment.parameter:
        return BindingKey(f"{scope}/{name}" if scope else name, registry.MACRO, "value")
    try:
        key = BindingKey(scope, registry.full_selector(name), assignment.parameter)
        registry.check_parameter(key)
    except LookupError as error:
        raise ConfigError(f"{assignment.line}: {error}") from error
    return key


def _resolve(value: Any, macros: set[str]) -> Any:
    """Replaces the references and macros in a parsed value with gin's own objects."""
    if isinstance(value, (list, tuple)):
        return type(value)(_resolve(item, macros) for item in value)
    if isinstance(value, dict):
        return {_resolve(key, macros): _resolve(item, macros) for key, item in value.items()}
    if isinstance(value, Macro):
        if value.name not in macros and not registry.is_constant(value.name):
            advice = registry.suggestion(value.name, macros) or f" Add `{value.name} = ...`."
            raise ConfigError(f"{value.line}: the macro %{value.name} is not defined.{advice}")
        return gin.config.parse_value(f"%{value.name}")
    if isinstance(value, Reference):
        *scopes, name = value.name.split("/")
        try:
            selector = registry.full_selector(name)
        except LookupError as error:
            raise ConfigError(f"{value.line}: {error}") from error
        return LocatedReference("/".join([*scopes, selector]), value.is_called, value.line)
    return value
