"""The `config.gin` of a run folder."""

import warnings
from pathlib import Path

import gin

from stackwise.checkpoints.files import replacing
from stackwise.config import registry

FILE_NAME = "config.gin"
TRAIN = "trax.supervised.trainer_lib.train"


def config_text(seed: int) -> str:
    """Returns gin's bindings, with the run's seed if `train` is among them."""
    text: str = gin.config_str(max_line_length=100)
    lines = [line for line in text.splitlines() if not line.startswith("# ====")]
    if registry.has_bindings(TRAIN):
        key = f"{registry.short_name(TRAIN)}.random_seed"
        lines = [line for line in lines if not line.startswith(f"{key} =")]
        lines += ["", "# The seed of this run:", f"{key} = {seed}"]
    return "\n".join(lines).strip() + "\n"


def write_config(folder: Path, text: str) -> None:
    """Writes the file atomically."""
    with replacing(folder / FILE_NAME) as partial:
        partial.write_text(text, encoding="utf-8")


def warn_about_unsaved_bindings() -> None:
    """Warns of bindings to Python objects, which a gin file cannot express."""
    lost = [str(key) for key, value in registry.bindings() if not registry.can_be_saved(value)]
    warn_of_lost_settings(lost)


def warn_of_lost_settings(names: list[str]) -> None:
    """Warns that the named settings, if there are any, will not be in the file."""
    if names:
        warnings.warn(
            f"{FILE_NAME} will lack {', '.join(names)}, set from Python, so it will not repeat "
            "this run. Set it in gin to have it saved.",
            stacklevel=3,
        )


def _settings_in(text: str) -> list[str]:
    return [x for x in text.splitlines() if x and not x.startswith(("#", "train.steps "))]


def warn_about_changes(saved_text: str, seed: int) -> None:
    """Warns if a run goes on under other settings than it had, apart from its length."""
    saved, current = _settings_in(saved_text), _settings_in(config_text(seed))
    changes = [f"- {line.strip()}" for line in saved if line not in current]
    changes += [f"+ {line.strip()}" for line in current if line not in saved]
    if changes:
        headline = "The run goes on with other settings. To start afresh, use another folder."
        warnings.warn("\n  ".join([headline, *changes]), stacklevel=3)
