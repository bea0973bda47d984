"""`Family`, which each kind of pretrained model implements, and the `Config` that it reads."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

from stackwise import layers as tl
from stackwise import shapes
from stackwise.interop.families.mapping import Entry

# What a model's last layers give. `docs/pretrained.md` has the shapes.
Head: TypeAlias = Literal[
    "none", "embedding", "classifier", "token_classifier", "masked_lm", "language_model", "seq2seq"
]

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
    """The settings in a `config.json`. Looking up a missing one is an error that names the file.

    It notes which have been looked up, so that the loader can warn of the others.
    """

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__(settings)
        self.path = path
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        """Returns a setting, or `default` if the file lacks it."""
        return self[key] if key in self else default  # noqa: SIM401

    def unread(self) -> dict[str, Any]:
        """Returns the settings that have not been looked up."""
        return {key: value for key, value in self.items() if key not in self._read}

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
        head: The head to build: the one that was asked for, or else `own_head()`.
        heads: Those that the family has.
        takes: What its inputs stand for.
        harmless_settings: Patterns for the settings of the config that the family does not read,
            and that change none of its numbers. `interop/settings.py` has the usual ones.
        optional_prefix: The start of tensor names that a file may leave out, as transformers does
            when it saves a model without a head.
        ignored_tensors: Patterns for the tensors that a file may hold and the model does not need.
            They leave out `optional_prefix`, and `*` matches anything. Any other tensor that the
            mapping does not name is an error.
    """

    heads: Sequence[Head] = ("language_model",)
    takes: Literal["text", "images"] = "text"
    harmless_settings: Sequence[str] = ()
    optional_prefix = ""
    ignored_tensors: Sequence[str] = ()

    def __init__(self, config: Config, head: Head | None = None) -> None:
        if head not in (None, *self.heads):
            raise ValueError(
                f"The head of a {config.get('model_type')} model must be one of "
                f"{list(self.heads)}; got {head!r}."
            )
        self.config = config
        self.head = head or self.own_head()

    def own_head(self) -> Head:
        """Returns the head that the folder was saved with."""
        return self.heads[0]

    def tied_tensors(self) -> tuple[str, str] | None:
        """Returns the names of the head's matrix and of the table that it is tied to, if it is.

        A file may hold either or both. If they differ, `tie_word_embeddings` is set to false.
        """
        return None

    @functools.cached_property
    def pad_id(self) -> int:
        """The id of padding. A causal model masks none, since no position sees the later ones."""
        return max(self.config.get("pad_token_id") or 0, 0)

    def tensor_name(self, stored_name: str) -> str:
        """Returns the mapping's name for a tensor that an older file may spell otherwise."""
        return stored_name

    def config_to_save(self) -> dict[str, Any]:
        """Returns the `config.json` that describes the model with this head."""
        return dict(self.config)

    @abc.abstractmethod
    def build(self, dropout: float) -> tl.Layer:
        """Returns the model without weights. Refuses the settings that it cannot reproduce."""

    @abc.abstractmethod
    def input_signature(self) -> shapes.Signature:
        """Returns the signature of any valid input, from which the arrays' shapes are inferred."""

    @abc.abstractmethod
    def mapping(self) -> Iterable[Entry]:
        """Yields an entry for each layer that has arrays, in any order."""
