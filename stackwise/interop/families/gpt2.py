"""GPT-2."""

from collections.abc import Iterator

from stackwise import layers as tl
from stackwise import models
from stackwise.interop.families.decoders import DecoderFamily
from stackwise.interop.families.mapping import Entry, Part, Tensor, linear, weight_and_bias

# The names that other families have for these sizes. If a config has both, they count.
_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


class GPT2Family(DecoderFamily):
    """Loads a `models.GPT2`."""

    name, ending = "GPT2", "LMHeadModel"
    table = "transformer.wte.weight"
    is_tied_by_default = True
    optional_prefix = "transformer."
    # The causal mask and its fill value; and the head, where it is not needed.
    ignored_tensors = ("*.attn.bias", "*.attn.masked_bias", "lm_head.weight")
    harmless_settings = (
        *("is_decoder", "n_ctx", "n_special", "predict_special_tokens", "summary_*"),
        "reorder_and_upcast_attn",  # All sums are float32 here.
    )

    def language_model(self, dropout: float) -> tl.Layer:
        config = self.config
        config.one_of("scale_attn_weights", [True], default=True)
        config.one_of("scale_attn_by_inverse_layer_idx", [False], default=False)
        config.one_of("add_cross_attention", [False], default=False)
        return models.GPT2(
            config["vocab_size"],
            d_model=self._size("n_embd"),
            d_ff=config.get("n_inner") or 4 * self._size("n_embd"),
            n_layers=self._size("n_layer"),
            n_heads=self._size("n_head"),
            max_len=self._size("n_positions"),
            dropout=dropout,
            epsilon=config.get("layer_norm_epsilon", 1e-5),
            ff_activation=config.activation("activation_function", default="gelu_new"),
            tie_embeddings=self.is_tied,
        )

    def _size(self, key: str) -> int:
        return int(self.config.get(_SYNONYMS[key], self.config.get(key)) or self.config[key])

    def mapping(self) -> Iterator[Entry]:
        n_blocks = self._size("n_layer")
        yield Entry("GPT2/0.Embedding_*", Tensor(self.table))
        yield Entry("GPT2/1.PositionalEncoding", Tensor("transformer.wpe.weight"))
        for i in range(n_blocks):
            yield from _block(f"GPT2/{3 + i}.Block", f"transformer.h.{i}")
        yield Entry(f"GPT2/{3 + n_blocks}.LayerNorm", weight_and_bias("transformer.ln_f"))
        if self.has_own_head:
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
