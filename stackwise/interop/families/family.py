"""`Family`, which each kind of pretrained model implements, and the `Config` that it reads."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from stackwise import layers as tl
from stackwise import shapes
from stackwise.interop.families.mapping import Entry

_ACTIVATIONS: dict[str, Callable[[], tl.Layer]] = {
    "gelu": tl.Gelu,
    "gelu_fast": tl.FastGelu,
    "gelu_new": tl.FastGelu,
    "gelu_pytorch_tanh": tl.FastGelu,
    "relu": tl.Relu,
    "silu": tl.Swish,
    "swish": tl.Swish,
}


class Config(dict[str, Any]):
    """The settings in a `config.json`. Looking up a missing one is an error that names the file."""

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings)
        self.path = path

    def __missing__(self, key: str) -> NoReturn:
        raise ValueError(f"{self.path} lacks {key!r}. Restore it.")

    def one_of(self, key: str, supported: Iterable[Any], *, default: Any) -> Any:
        """Returns a setting, and refuses it unless it has one of the supported values."""
        value, supported = self.get(key, default), list(supported)
        if value not in supported:
            raise NotImplementedError(f"{key} is {value!r}, but only {supported} can be loaded.")
        return value

    def activation(self, key: str, *, default: str) -> Callable[[], tl.Layer]:
        """Returns the layer constructor for a setting that names an activation function."""
        return _ACTIVATIONS[self.one_of(key, _ACTIVATIONS, default=default)]


class Family(abc.ABC):
    """How one kind of Hugging Face model corresponds to a tree of layers.

    Loading and saving both use this one description. An instance belongs to one config, so any
    setting may decide the layers and the tensors, as `architectures` decides a model's head.

    Attributes:
        config: The model's `config.json`.
        optional_prefix: The start of tensor names that a file may leave out, as transformers does
            when it saves a model without a head.
        ignored_tensors: Patterns for the tensors that a file may hold and the model does not need.
            They leave out `optional_prefix`, and `*` matches anything. Any other tensor that the
            mapping does not name is an error.
    """

    optional_prefix = ""
    ignored_tensors: Sequence[str] = ()

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def build(self, dropout: float) -> tl.Layer:
        """Returns the model without weights. Refuses the settings that it cannot reproduce."""

    @abc.abstractmethod
    def input_signature(self) -> shapes.Signature:
        """Returns the signature of any valid input, from which the arrays' shapes are inferred."""

    @abc.abstractmethod
    def mapping(self) -> Iterable[Entry]:
        """Yields an entry for each layer that has arrays, in any order."""
