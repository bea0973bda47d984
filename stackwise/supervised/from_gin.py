"""What gin's bindings say about `train`, and warnings about those that will not do as meant."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin

from stackwise.base import Layer
from stackwise.config import load_config, registry
from stackwise.config.reports import macro_is_referenced
from stackwise.data import Inputs
from stackwise.data.readers.sources import Source
from stackwise.data.run_files import RunFiles
from stackwise.errors import ConfigError
from stackwise.fastmath.types import Tree
from stackwise.optimizers import Optimizer
from stackwise.runs import saved_config
from stackwise.runs.saved_config import TRAIN
from stackwise.storage import as_path, local_path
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


def has_inputs() -> bool:
    """Tells whether the config describes the data."""
    return is_bound("inputs") or registry.has_bindings("trax.data.batcher")


def bind_data(
    config_name: str,
    source: Source | None,
    input_columns: Sequence[str] | None,
    label_column: str | None,
) -> None:
    """Binds the macros through which a config takes its data, for the values that are given."""
    if isinstance(source, (str, os.PathLike)):
        path = local_path(source, "The data")
        # An absolute path lets the saved config work from any folder.
        _bind_macro(config_name, "DATA", str(path.absolute()), "--data", "text_inputs.path")
        if not os.path.exists(path):  # noqa: PTH110 - `Path` would raise for a long text.
            hint = " A text goes in a list, or after --text." if " " in path.name else ""
            raise FileNotFoundError(f"{path} does not exist. Give the path of the data.{hint}")
    elif source is not None:
        _bind_macro(config_name, "DATA", _Uncopied(source), "--data", "text_inputs.path")
    if input_columns is not None:
        example = "array_inputs.input_columns"
        _bind_macro(config_name, "INPUT_COLUMNS", input_columns, "--input-column", example)
    if label_column is not None:
        example = "array_inputs.label_column"
        _bind_macro(config_name, "LABEL_COLUMN", label_column, "--label-column", example)


def bind_pretrained(config_name: str, name_or_folder: str) -> None:
    """Binds the macro through which a config takes its pretrained model."""
    folder = as_path(name_or_folder)
    name = str(folder.absolute()) if folder.is_dir() else name_or_folder
    _bind_macro(config_name, "PRETRAINED", name, "--model", "from_pretrained.name_or_folder")


class _Uncopied:
    """Lets gin pass on an object itself. It copies every bound value that it passes."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __deepcopy__(self, memo: object) -> object:
        return self._value


def bind_reading(config_name: str, options: Mapping[str, object]) -> None:
    """Gives Stackwise's readers in `train.inputs` the options that are not None."""
    for name, value in options.items():
        if value is None:
            continue
        if not (readers := _readers_with(name)):
            raise ConfigError(
                f"{config_name}: the option `{name}` is for inputs that take it, such as "
                "`train.inputs = @table_inputs`. Leave it out, and tell your own inputs."
            )
        for reader in readers:
            gin.bind_parameter((*reader, name), value)


def forget_the_encoding() -> None:
    """Makes those readers detect the encoding, whatever the config says."""
    for reader in _readers_with("encoding"):
        gin.bind_parameter((*reader, "encoding"), None)


def bind_epochs(epochs: float) -> None:
    """Makes the run, and any schedule that uses `n_steps`, last exactly so many epochs."""
    limits = ["trax.data.n_steps.at_least = 1", "trax.data.n_steps.at_most = None"]
    steps = f"{TRAIN}.steps = @trax.data.n_steps"
    load_config(bindings=[f"trax.data.n_steps.epochs = {epochs}", *limits, steps])


def _readers_with(parameter: str) -> list[tuple[str, str]]:
    inputs = dict(registry.bindings()).get(registry.BindingKey("", TRAIN, "inputs"))
    return [
        reference.config_key
        for reference in gin.config.iterate_references(inputs)
        if reference.configurable.selector.startswith("trax.data.")
        and parameter in inspect.signature(reference.configurable.wrapper).parameters
    ]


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
