"""What gin's bindings say about `train`, and warnings about those that will not do as meant."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gin

from stackwise.base import Layer
from stackwise.config import registry
from stackwise.config.reports import macro_is_referenced
from stackwise.data import Inputs
from stackwise.data.run_files import RunFiles
from stackwise.errors import ConfigError
from stackwise.fastmath.types import Tree
from stackwise.optimizers import Optimizer
from stackwise.runs import saved_config
from stackwise.runs.saved_config import TRAIN
from stackwise.storage import local_path
from stackwise.supervised import building


def is_bound(parameter: str) -> bool:
    """Tells whether the config sets a parameter of `train`."""
    return any(key == ("", TRAIN, parameter) for key, _ in registry.bindings())


def configured(parameter: str) -> Any:
    """Returns what `train` would get for one parameter, and builds nothing else of the run."""
    if not is_bound(parameter):
        return inspect.signature(gin.get_configurable(TRAIN)).parameters[parameter].default
    # Copying a bound value is how gin resolves the references in it.
    return copy.deepcopy(dict(registry.bindings())[registry.BindingKey("", TRAIN, parameter)])


def text_is_tokenized() -> bool:
    """Tells whether the config makes `text_inputs` use a tokenizer in place of bytes."""
    return any(
        registry.without_macro(value) is not None
        for key, value in registry.bindings()
        if key.selector == "trax.data.text_inputs" and key.parameter in ("vocab_size", "tokenizer")
    )


def untrained_model() -> tuple[Layer, Tree]:
    """Returns the config's model, without weights, and the first batch of its data."""
    with RunFiles().in_use():
        inputs = building.build("inputs", configured("inputs"), Inputs)
        model = building.build_model(configured("model"), "train")
    return model, next(iter(inputs.train_stream(1)))


def bind_data(
    config_name: str,
    path: str | os.PathLike[str] | None,
    input_columns: Sequence[str] | None,
    label_column: str | None,
) -> None:
    """Binds the macros through which a config takes its data, for the values that are given."""
    if path is not None:
        path = local_path(path, "The data")
        # An absolute path lets the saved config work from any folder.
        _bind_macro(config_name, "DATA", str(path.absolute()), "--data", "text_inputs.path")
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Give the path of the data.")
    if input_columns is not None:
        example = "array_inputs.input_columns"
        _bind_macro(config_name, "INPUT_COLUMNS", input_columns, "--input-column", example)
    if label_column is not None:
        example = "array_inputs.label_column"
        _bind_macro(config_name, "LABEL_COLUMN", label_column, "--label-column", example)


def bind_encoding(config_name: str, encoding: str | None) -> None:
    """Sets `encoding` for Stackwise's readers in `train.inputs`; None has it detected."""
    inputs = dict(registry.bindings()).get(registry.BindingKey("", TRAIN, "inputs"))
    readers = [
        reference
        for reference in gin.config.iterate_references(inputs)
        if reference.configurable.selector.startswith("trax.data.")
        and "encoding" in inspect.signature(reference.configurable.wrapper).parameters
    ]
    if encoding is not None and not readers:
        raise ConfigError(
            f"{config_name}: --encoding is for inputs that read a file, such as `train.inputs = "
            "@text_inputs`. Leave it out, and tell your own inputs the encoding."
        )
    for reader in readers:
        gin.bind_parameter((*reader.config_key, "encoding"), encoding)


def _bind_macro(config_name: str, macro: str, value: object, flag: str, example: str) -> None:
    if not macro_is_referenced(macro):
        raise ConfigError(
            f"{config_name}: {flag} sets the macro %{macro}, which this config does not use. Add "
            f"`{macro} = None`, and a binding such as `{example} = %{macro}`."
        )
    gin.bind_parameter((macro, registry.MACRO, "value"), value)


def warn_about_python_arguments(train: Callable[..., object], arguments: dict[str, Any]) -> None:
    """In a run that gin configures, names the arguments that came from Python instead."""
    if arguments["output_dir"] is None or not registry.has_bindings(TRAIN):
        return
    used = {key for key, _ in registry.bindings() if registry.was_used(key)}
    from_python = [
        f"train.{name}"
        for name, parameter in inspect.signature(train).parameters.items()
        if name not in ("output_dir", "random_seed")
        and arguments[name] is not parameter.default
        and registry.BindingKey("", TRAIN, name) not in used
    ]
    saved_config.warn_of_lost_settings(from_python)


def warn_about_a_bound_learning_rate(optimizer: Optimizer) -> None:
    """Warns if gin gives an optimizer a learning rate, which a schedule then replaces."""
    for key, _ in registry.bindings():
        is_its_own = key.selector.endswith(f".{type(optimizer).__name__}")
        if is_its_own and key.parameter == "learning_rate":
            warnings.warn(
                f"{key} had no effect, because train.lr_schedule_fn sets the rate. Change the "
                "schedule, or set `train.lr_schedule_fn = None`.",
                stacklevel=2,
            )
