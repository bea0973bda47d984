"""The options that stand for macros of a config."""

import argparse
from pathlib import Path

import gin

from stackwise.config import registry
from stackwise.config.reports import macro_is_referenced
from stackwise.config.statements import Assignment, read_file
from stackwise.errors import ConfigError

# For each option: its macro, and a parameter that might take it.
_MACROS = {
    "data": ("DATA", "text_inputs.path"),
    "input_column": ("INPUT_COLUMNS", "array_inputs.input_columns"),
    "label_column": ("LABEL_COLUMN", "array_inputs.label_column"),
}


def bind_data_options(arguments: argparse.Namespace, config: str) -> None:
    """Binds the macros of those options that were given."""
    for option, (macro, parameter) in _MACROS.items():
        if (value := getattr(arguments, option, None)) is None:
            continue
        if not macro_is_referenced(macro):
            raise ConfigError(
                f"{config}: --{option.replace('_', '-')} sets the macro %{macro}, which this "
                f"config does not use. Add `{macro} = None`, and a binding such as "
                f"`{parameter} = %{macro}`."
            )
        if option == "data":
            if not (path := Path(value).expanduser()).exists():
                raise FileNotFoundError(f"--data: {path} does not exist.")
            value = str(path.absolute())  # So that the saved config works from any folder.
        gin.bind_parameter((macro, registry.MACRO, "value"), value)


def refuse_to_forget_the_data(folder: Path) -> None:
    """Stops a run that was given --data from going on with the config's default data."""
    from stackwise.checkpoints.formats import find_checkpoint
    from stackwise.supervised.saved_config import FILE_NAME

    has_run = find_checkpoint(folder) and (folder / FILE_NAME).is_file()
    data = dict(registry.bindings()).get(registry.BindingKey("DATA", registry.MACRO, "value"), "")
    if has_run and data is None:
        for statement in read_file(folder / FILE_NAME):
            if isinstance(statement, Assignment) and statement.name == "DATA" and statement.value:
                raise ConfigError(
                    f"{statement.line}: the run in {folder} was trained on {statement.value}. "
                    "Pass --data to go on with it, or choose another --output-dir."
                )


def is_bound(train_parameter: str) -> bool:
    """Tells whether the config sets a parameter of `train`."""
    from stackwise.supervised.saved_config import TRAIN

    return any(key == ("", TRAIN, train_parameter) for key, _ in registry.bindings())
