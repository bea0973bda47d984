"""What the families of causal language models have in common."""

import abc
from typing import Any

import numpy as np

from stackwise import layers as tl
from stackwise import shapes
from stackwise.interop.families.family import Family, Head


class DecoderFamily(Family):
    """A language model whose last layer is its head. The head 'none' leaves that out.

    Attributes:
        name: How the names of its classes in transformers start.
        ending: How that of the language model ends.
        table: The name of the embedding's tensor.
        is_tied_by_default: The default of `tie_word_embeddings`.
    """

    heads = ("language_model", "none")
    name: str
    ending = "ForCausalLM"
    table: str
    is_tied_by_default = False

    @property
    def is_tied(self) -> bool:
        """Whether the head uses the embedding's table."""
        return bool(self.config.get("tie_word_embeddings", self.is_tied_by_default))

    @property
    def has_own_head(self) -> bool:
        """Whether the model has a head with a matrix of its own."""
        return self.head == "language_model" and not self.is_tied

    def own_head(self) -> Head:
        is_bare = self.config.get("architectures") == [f"{self.name}Model"]
        return "none" if is_bare and not self.is_tied else "language_model"

    def tied_tensors(self) -> tuple[str, str] | None:
        is_in_use = self.head == "language_model" and self.is_tied
        return ("lm_head.weight", self.table) if is_in_use else None

    def config_to_save(self) -> dict[str, Any]:
        ending = "Model" if self.head == "none" else self.ending
        return super().config_to_save() | {"architectures": [self.name + ending]}

    def build(self, dropout: float) -> tl.Layer:
        self.config.one_of("is_causal", [True, None], default=True)
        model = self.language_model(dropout)
        return tl.Serial(model.sublayers[:-1], name=model.name) if self.head == "none" else model

    @abc.abstractmethod
    def language_model(self, dropout: float) -> tl.Layer:
        """Returns the model with its head."""

    def input_signature(self) -> shapes.Signature:
        return shapes.ShapeDtype((1, 1), np.int32)
