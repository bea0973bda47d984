"""The `config.gin` of a run folder."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from stackwise.checkpoints.files import replacing
from stackwise.config import registry, writing
from stackwise.config.statements import Assignment, read_text
from stackwise.errors import ConfigError
from stackwise.text_files import read_lines

FILE_NAME = "config.gin"
TRAIN = "trax.supervised.trainer_lib.train"
FROM_PYTHON = "(from Python)"  # What `read_settings` gives for a value that the file lacks.

_MISSING = "# Set from Python, and so missing here: "


def config_text(seed: int) -> str:
    """Returns gin's bindings, with the run's seed if `train` is among them."""
    lines = [x for x in writing.bindings_text().splitlines() if not x.startswith("# ====")]
    if registry.has_bindings(TRAIN):
        key = f"{registry.short_name(TRAIN)}.random_seed"
        lines = [line for line in lines if not line.startswith(f"{key} =")]
        lines += ["", "# The seed of this run:", f"{key} = {seed}"]
    if lost := writing.unwritable_bindings():
        lines += ["", _MISSING + ", ".join(map(str, lost))]
    return "\n".join(lines).strip() + "\n"


def write_config(folder: Path, text: str) -> None:
    """Writes the file atomically."""
    with replacing(folder / FILE_NAME) as partial:
        partial.write_text(text, encoding="utf-8")


def read_settings(path: Path) -> dict[str, str]:
    """Returns the text of each value in a saved file, by what it sets. Nothing is imported."""
    settings: dict[str, str] = {}
    for line in _unwrapped("".join(read_lines(path))):
        name, equals, value = line.partition("=")
        if line.startswith(_MISSING):
            settings |= dict.fromkeys(line.removeprefix(_MISSING).split(", "), FROM_PYTHON)
        elif equals and not line.startswith("#"):
            settings[name.strip()] = value.strip()
    return settings


def warn_about_unsaved_bindings() -> None:
    """Warns of bindings to Python objects, which a gin file cannot express."""
    warn_of_lost_settings([str(key) for key in writing.unwritable_bindings()])


def warn_of_lost_settings(names: list[str]) -> None:
    """Warns that the named settings, if there are any, will not be in the file."""
    if names:
        warnings.warn(
            f"{FILE_NAME} will lack {', '.join(names)}, set from Python, so it will not repeat "
            "this run. Set it in gin to have it saved.",
            stacklevel=3,
        )


def warn_of_missing_settings(path: Path) -> None:
    """Warns if a saved file says that it lacks some of its run's settings."""
    if found := re.search(f"^{_MISSING}(.*)", path.read_text("utf-8", "replace"), re.MULTILINE):
        warnings.warn(
            f"{path} lacks {found[1]}, which the run had from Python, so defaults take their "
            "place. Write them there, and remove the comment that names them.",
            stacklevel=3,
        )


def warn_about_changes(saved_text: str, seed: int, checked_paths: Sequence[str] = ()) -> None:
    """Warns if a run goes on under other settings than it had, apart from its length.

    A setting that is now one of `checked_paths` is no change, since data is known by its content.
    """
    saved, current = _settings_in(saved_text), _settings_in(config_text(seed))
    same = {key for key, text in current.items() if _value(text) in checked_paths}
    same |= {key for key in saved.keys() & current if _value(saved[key]) == _value(current[key])}
    changes = [f"- {text}" for key, text in saved.items() if key not in same]
    changes += [f"+ {text}" for key, text in current.items() if key not in same]
    if changes:
        headline = "The run goes on with other settings. To start afresh, use another folder."
        warnings.warn("\n  ".join([headline, *changes]), stacklevel=3)


def _settings_in(text: str) -> dict[str, str]:
    """Returns each statement on one line, by what it sets."""
    lines = _unwrapped(text)
    settings = {x.partition(" = ")[0]: x for x in lines if x and not x.startswith("#")}
    settings.pop(f"{registry.short_name(TRAIN)}.steps", None)
    return settings


def _unwrapped(text: str) -> list[str]:
    return re.sub(r"(?: \\)?\n +", " ", text).splitlines()


def _value(statement: str) -> object:
    """Returns the value that a statement sets, or its text if it sets none that can be parsed."""
    try:
        (parsed,) = read_text(statement, FILE_NAME, Path(), allow_imports=False)
    except ConfigError:  # An earlier release wrote the `repr` of any macro.
        return statement
    return parsed.value if isinstance(parsed, Assignment) else statement
