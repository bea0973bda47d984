"""BERT with the inputs, heads and order of weights that it has in Trax.

For new work, `interop.from_pretrained` gives a `BERTEncoder`, which has dropout and trained heads.
"""

import os
from collections.abc import Callable
from functools import partial

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.initialising import keeps_weights, needs_only_shapes
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import CheckpointError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array
from stackwise.models.configurable_blocks import flat_mask
from stackwise.models.parts import whole_sequence_mode

__all__ = [
    "BERT",
    "AddBias",
    "BERTClassifierHead",
    "BERTMLMHead",
    "BERTPretrainingHead",
    "BERTPretrainingLoss",
    "BERTRegressionHead",
    "PretrainedBERT",
]


@configurable("trax.models")
def BERT(
    d_model: int = 768,
    vocab_size: int = 30522,
    max_len: int = 512,
    type_vocab_size: int = 2,
    n_heads: int = 12,
    d_ff: int = 3072,
    n_layers: int = 12,
    head: Callable[[], Layers] | None = None,
    init_checkpoint: str | os.PathLike[str] | None = None,
    mode: Mode = "eval",
) -> "PretrainedBERT":
    """Encodes ids and segment ids, both `[batch, length]`; a third input is ignored.

    Without a head, the outputs are the pooled vector `[batch, d_model]` and the sequence
    `[batch, length, d_model]`. No position attends to the id 0. There is no dropout.

    Args:
        d_model: The depth of each token's vector.
        vocab_size: The number of ids.
        max_len: Longer inputs are an error.
        type_vocab_size: The number of segment ids.
        n_heads: The number of attention heads.
        d_ff: The depth inside the feed-forward layers.
        n_layers: The number of blocks.
        head: Makes the layer that gets the two outputs, as `BERTRegressionHead` does.
        init_checkpoint: The weights that `init` gives all but the head; see `PretrainedBERT`.
            **It counts only in train mode**, since a run's eval model gets the trained weights.
        mode: 'train' or 'eval'.
    """
    if isinstance(head, tl.Layer):
        raise TypeError(
            "head must be a function that makes the layer, such as `lambda: "
            "BERTClassifierHead(2)`. In gin, write `@name` without parentheses."
        )
    mode, d_head = whole_sequence_mode(mode), d_model // n_heads
    norm = partial(tl.LayerNorm, center=True, epsilon=1e-12)

    def block() -> tl.Layer:  # From (vectors, mask) to the same.
        attention = tl.SelfAttention(n_heads, d_head, d_head, masked=True, bias=True, mode=mode)
        return tl.Serial(
            tl.Residual(tl.Select([0, 1, 1]), attention, AddBias()),
            norm(),
            tl.Residual(tl.Dense(d_ff), tl.Gelu(), tl.Dense(d_model)),
            norm(),
            name="Block",
        )

    embeddings = tl.Serial(
        tl.Select([0, 1, 0], n_in=3),
        tl.Parallel(
            tl.Embedding(vocab_size, d_model),
            tl.Embedding(type_vocab_size, d_model),
            [tl.PaddingMask(0), flat_mask()],
        ),
        tl.Add(),
        tl.PositionalEncoding(max_len, mode=mode),
        norm(),
        name="Embeddings",
    )
    first_token = tl.Fn("FirstToken", _first_token, traits=STOCK)
    model = PretrainedBERT(
        embeddings,  # vectors, mask
        [block() for _ in range(n_layers)],
        tl.Select([0, 0], n_in=2),
        tl.Serial(first_token, tl.Dense(d_model), tl.Tanh(), name="Pooler"),
        head() if head else None,
        init_checkpoint=init_checkpoint if mode == "train" else None,
    )
    return declare(model, sees_whole_sequences=True)


def _first_token(x: Array) -> Array:
    return x[:, 0]


class AddBias(tl.Layer):
    """Adds a learnt vector, which starts as zeros, to `[..., depth]`."""

    traits = STOCK.replace(is_positionwise=True)
    weight_names = ("bias",)

    def forward(self, x: Array) -> Array:
        return x + self.weights

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = np.zeros(input_signature.shape[-1:], np.float32)


class PretrainedBERT(tl.Serial):
    """A `Serial` that starts with `BERT`'s layers, and whose `init` gives those trained weights.

    Args:
        *sublayers: The layers. Those after the pooler get random weights, as usual.
        init_checkpoint: One of the following, or None for random weights throughout. It is read by
            `init`. A run that resumes keeps its own weights.

            - 'bert-base-uncased', which comes from the Hugging Face Hub and needs the extra `hf`.
            - A local folder with a BERT in Hugging Face's format.
            - A local checkpoint of Google's release, such as 'folder/bert_model.ckpt', or its
              folder. That needs the extra `tensorflow`.
    """

    traits = STOCK

    def __init__(
        self, *sublayers: Layers, init_checkpoint: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__(list(sublayers))
        self.init_checkpoint = None if init_checkpoint is None else os.fspath(init_checkpoint)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        # As after `with_lora`, when only the new layers are to be initialised.
        is_trained = keeps_weights() and fastmath.tree_leaves(self.weights[:1])
        super().init_weights_and_state(input_signature)
        if self.init_checkpoint is not None and not (is_trained or needs_only_shapes()):
            self._load(self.init_checkpoint)

    def _load(self, source: str) -> None:
        from stackwise.interop.bert_checkpoints import read_bert_weights

        trained = read_bert_weights(source)
        weights = fastmath.tree_flatten(self.weights)
        for i, (name, array) in enumerate(trained.items()):
            wanted = list(weights[i].shape) if i < len(weights) else "no more weights"
            if list(array.shape) != wanted:
                raise CheckpointError(
                    f"{source} has {name} as {list(array.shape)}, where the model has {wanted}. "
                    "Give BERT the checkpoint's sizes, n_heads and n_layers."
                )
            weights[i] = np.asarray(array)
        self.weights = fastmath.tree_unflatten(weights, self.weights)[0]


@configurable("trax.models")
@configurable("trax.models.research.bert")
def BERTClassifierHead(n_classes: int) -> tl.Serial:
    """Maps the pooled vector to logits `[batch, n_classes]`."""
    return tl.Serial(tl.Select([0], n_in=2), _last_layer(n_classes))


@configurable("trax.models")
@configurable("trax.models.research.bert")
def BERTRegressionHead() -> tl.Serial:
    """Maps the pooled vector to numbers `[batch]`."""
    return tl.Serial(tl.Select([0], n_in=2), _last_layer(1), tl.Sum(axis=-1, keepdims=False))


@configurable("trax.models.research.bert")
def BERTMLMHead(vocab_size: int = 30522) -> tl.Serial:
    """Maps the sequence to logits `[batch, length, vocab_size]`, with a matrix of its own."""
    return tl.Serial(tl.Select([1], n_in=2), _last_layer(vocab_size))


@configurable("trax.models.research.bert")
def BERTPretrainingHead(n_classes: int) -> tl.Layer:
    """Gives the logits of `BERTClassifierHead`, and then those of `BERTMLMHead`."""
    return tl.Branch(BERTClassifierHead(n_classes), BERTMLMHead())


def _last_layer(n_units: int) -> tl.Layer:
    return tl.Dense(n_units, tl.RandomNormalInitializer(0.02), tl.RandomNormalInitializer(1e-6))


@configurable("trax.models.research.bert")
def BERTPretrainingLoss() -> tl.Serial:
    """Adds the weighted cross-entropies of the two outputs of `BERTPretrainingHead`.

    After those, it takes the sentences' labels and weights, and the tokens' labels and weights.
    """
    return tl.Serial(
        tl.Select([0, 2, 3, 1, 4, 5]),
        tl.Parallel(tl.WeightedCategoryCrossEntropy(), tl.WeightedCategoryCrossEntropy()),
        tl.Add(),
        name="BERTPretrainingLoss",
    )
