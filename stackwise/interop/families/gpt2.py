"""GPT-2."""

from collections.abc import Iterator

import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.interop.families.family import Family
from stackwise.interop.families.mapping import Entry, Part, Tensor, linear, weight_and_bias


class GPT2Family(Family):
    """Loads a `models.GPT2`."""

    optional_prefix = "transformer."
    # The causal mask and its fill value; and the head, where it is tied to the embedding.
    ignored_tensors = ("*.attn.bias", "*.attn.masked_bias", "lm_head.weight")

    @property
    def is_tied(self) -> bool:
        """Whether the head uses the embedding's table."""
        return bool(self.config.get("tie_word_embeddings", True))

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        config.one_of("scale_attn_weights", [True], default=True)
        config.one_of("scale_attn_by_inverse_layer_idx", [False], default=False)
        return models.GPT2(
            config["vocab_size"],
            d_model=config["n_embd"],
            d_ff=config.get("n_inner") or 4 * config["n_embd"],
            n_layers=config["n_layer"],
            n_heads=config["n_head"],
            max_len=config["n_positions"],
            dropout=dropout,
            epsilon=config.get("layer_norm_epsilon", 1e-5),
            ff_activation=config.activation("activation_function", default="gelu_new"),
            tie_embeddings=self.is_tied,
        )

    def input_signature(self) -> shapes.Signature:
        return shapes.ShapeDtype((1, 1), np.int32)

    def mapping(self) -> Iterator[Entry]:
        n_blocks = self.config["n_layer"]
        yield Entry("GPT2/0.Embedding_*", Tensor("transformer.wte.weight"))
        yield Entry("GPT2/1.PositionalEncoding", Tensor("transformer.wpe.weight"))
        for i in range(n_blocks):
            yield from _block(f"GPT2/{3 + i}.Block", f"transformer.h.{i}")
        yield Entry(f"GPT2/{3 + n_blocks}.LayerNorm", weight_and_bias("transformer.ln_f"))
        if not self.is_tied:
            yield Entry("GPT2/*.Head", linear("lm_head", has_bias=False))


def _block(path: str, module: str) -> list[Entry]:
    """GPT-2's blocks store their matrices `[inputs, outputs]`, as `Dense` does."""
    attention, feed_forward = f"{path}/0.Residual", f"{path}/1.Residual"
    qkv = f"{module}.attn.c_attn"
    return [
        Entry(f"{attention}/*.LayerNorm", weight_and_bias(f"{module}.ln_1")),
        Entry(f"{attention}/*.Queries/0.Dense_*", weight_and_bias(qkv, Part(0, of=3))),
        Entry(f"{attention}/*.Keys/0.Dense_*", weight_and_bias(qkv, Part(1, of=3))),
        Entry(f"{attention}/*.Values/0.Dense_*", weight_and_bias(qkv, Part(2, of=3))),
        Entry(f"{attention}/*.Output/1.Dense_*", weight_and_bias(f"{module}.attn.c_proj")),
        Entry(f"{feed_forward}/*.LayerNorm", weight_and_bias(f"{module}.ln_2")),
        Entry(f"{feed_forward}/*.FeedForward/0.Dense_*", weight_and_bias(f"{module}.mlp.c_fc")),
        Entry(f"{feed_forward}/*.FeedForward/2.Dense_*", weight_and_bias(f"{module}.mlp.c_proj")),
    ]
