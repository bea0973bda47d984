"""GPT-2 and Llama. As in Hugging Face's models, a position's logits are for the *next* token.

So their targets are the ids one place later, as `text_inputs(next_token=True)` makes them. Their
blocks are named `Block`, and the last layer `Head`. They take `TransformerLM`'s arguments, and:

- `epsilon`: the `epsilon` of each normalisation layer.
- `tie_embeddings`: whether the head uses the embedding's table.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import declare, portable
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Key
from stackwise.layers.initializers import Initializer, kernel_option

__all__ = ["GPT2", "Llama"]


@configurable("trax.models")
def GPT2(
    vocab_size: int,
    *,
    d_model: int = 768,
    d_ff: int = 3072,
    n_layers: int = 12,
    n_heads: int = 12,
    max_len: int = 1024,
    dropout: float = 0.0,
    epsilon: float = 1e-5,
    ff_activation: Callable[[], tl.Layer] = tl.FastGelu,
    tie_embeddings: bool = True,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps ids `[batch, length]` to the next ids' logits `[batch, length, vocab_size]`."""
    norm = functools.partial(tl.LayerNorm, center=True, epsilon=epsilon)
    drop = functools.partial(tl.Dropout, dropout, mode=mode)

    def block() -> tl.Layer:
        attention = tl.GroupedQueryAttention(
            d_model,
            n_heads,
            use_bias=True,
            dropout=dropout,
            max_inference_length=max_len,
            mode=mode,
        )
        feed_forward = tl.Serial(
            tl.Dense(d_ff), ff_activation(), tl.Dense(d_model), name="FeedForward"
        )
        halves = [tl.Residual(norm(), half, drop()) for half in (attention, feed_forward)]
        return tl.Serial(halves, name="Block")

    body: Layers = [
        tl.PositionalEncoding(max_len, mode=mode),
        drop(),
        [block() for _ in range(n_layers)],
    ]
    return _language_model("GPT2", vocab_size, d_model, [body, norm()], tie_embeddings)


@configurable("trax.models")
def Llama(
    vocab_size: int,
    *,
    d_model: int = 512,
    d_ff: int = 1408,
    n_layers: int = 8,
    n_heads: int = 8,
    n_kv_heads: int | None = None,
    d_head: int | None = None,
    max_len: int = 2048,
    dropout: float = 0.0,
    epsilon: float = 1e-6,
    rotary_base: float = 10000.0,
    rotary_slowdowns: Sequence[float] = (1.0,),
    biases: Sequence[str] = (),
    has_head_norms: bool = False,
    has_value_residual: bool = False,
    convolution_size: int = 0,
    zero_init_outputs: bool = False,
    ff_activation: Callable[[], tl.Layer] = tl.Swish,
    tie_embeddings: bool = False,
    mode: Mode = "train",
) -> tl.Serial:
    """Maps ids `[batch, length]` to the next ids' logits `[batch, length, vocab_size]`.

    See `GroupedQueryAttention` and `RotaryPositions` for their arguments. Dropout is on the
    attention weights. `biases` names the projections that have a bias: 'qkv', 'output', 'ff'.
    `has_head_norms` applies `RMSNorm` to each head's queries and keys, as Qwen3 does.

    Three options speed up training from scratch:

    - `has_value_residual` mixes the first block's values into those of the others; see
      `ValueResidual`.
    - `convolution_size`, unless 0, puts a `CausalDepthwiseConv` of that size before each attention
      and each feed-forward layer. It starts as the identity.
    - `zero_init_outputs` starts the last projection of those layers as zeros, so that each block
      starts as the identity; and the head too, unless it is tied.
    """
    if not set(biases) <= {"qkv", "output", "ff"}:
        raise ValueError(f"biases must be a list of 'qkv', 'output' and 'ff'; got {biases!r}.")

    output_initializer = tl.RandomNormalInitializer(0.0) if zero_init_outputs else None

    def half(layer: tl.Layer) -> tl.Layer:
        if not convolution_size:
            return tl.Residual(tl.RMSNorm(epsilon), layer)
        convolution = tl.CausalDepthwiseConv(convolution_size, _identity_kernel, mode=mode)
        return tl.Residual(tl.RMSNorm(epsilon), convolution, layer)

    def block(after_values: Callable[[], tl.Layer]) -> tl.Layer:
        attention = tl.GroupedQueryAttention(
            d_model,
            n_heads,
            n_kv_heads,
            d_head=d_head,
            positions=functools.partial(
                tl.RotaryPositions, rotary_base, max_len=max_len, slowdowns=rotary_slowdowns
            ),
            head_norm=functools.partial(tl.RMSNorm, epsilon) if has_head_norms else None,
            after_values=after_values if has_value_residual else None,
            use_bias="qkv" in biases,
            use_output_bias="output" in biases,
            output_initializer=output_initializer,
            dropout=dropout,
            max_inference_length=max_len,
            mode=mode,
        )
        gated = tl.GatedFeedForward(
            d_model,
            d_ff,
            activation=ff_activation,
            use_bias="ff" in biases,
            output_initializer=output_initializer,
        )
        return tl.Serial(half(attention), half(gated), name="Block")

    # With a value residual, the first block leaves its values on the stack, below the vectors.
    body: Layers = [
        [block(tl.ValueResidual if i else tl.Dup) for i in range(n_layers)],
        tl.Select([0], n_in=2) if has_value_residual and n_layers else None,
        tl.RMSNorm(epsilon),
    ]
    return _language_model("Llama", vocab_size, d_model, body, tie_embeddings, output_initializer)


@portable
def _identity_kernel(shape: Sequence[int], rng: Key) -> Array:
    """Gives a `CausalDepthwiseConv` the weight 1 for the present position, and 0 for the past."""
    size, depth = shape
    return np.concatenate(
        [np.ones((1, depth), np.float32), np.zeros((size - 1, depth), np.float32)]
    )


def _language_model(
    name: str,
    vocab_size: int,
    d_model: int,
    body: Layers,
    is_tied: bool,
    head_initializer: Initializer | None = None,
) -> tl.Serial:
    embedding = tl.Embedding(
        vocab_size, d_model, kernel_initializer=tl.RandomNormalInitializer(0.02)
    )
    options = kernel_option(head_initializer)
    head = tl.TiedLogits(embedding) if is_tied else tl.Dense(vocab_size, use_bias=False, **options)
    model = tl.Serial(embedding, body, declare(head, title="Head"), name=name)
    return declare(model, predicts_next_token=True)


def config_of(model: tl.Layer) -> dict[str, Any]:
    """Returns the content of a pretrained model's `config.json`, or `{}` for any other model."""
    return dict(_origin_of(model).get("config", {}))


def stop_ids_of(model: tl.Layer) -> list[int]:
    """Returns the ids that end a pretrained model's texts, or `[]` for any other model."""
    ids = _special_ids(model, "eos_token_id")
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def start_id_of(model: tl.Layer) -> int:
    """Returns the id from which a model continues an empty prompt."""
    return int(_special_ids(model, "bos_token_id") or 0)


def sampling_of(model: tl.Layer) -> dict[str, Any]:
    """Returns those of `temperature`, `top_k` and `top_p` that a pretrained model recommends."""
    settings = _origin_of(model).get("generation", {})
    if not settings.get("do_sample"):
        return {}
    # To transformers, a `top_k` of 0 sets no limit.
    return {key: settings[key] for key in ("temperature", "top_k", "top_p") if settings.get(key)}


def _special_ids(model: tl.Layer, key: str) -> Any:
    """Looks in `generation_config.json` first, and then in `config.json`."""
    return _origin_of(model).get("generation", {}).get(key, config_of(model).get(key))


def _origin_of(model: tl.Layer) -> dict[str, Any]:
    return dict(json.loads(model.traits.origin or "{}"))
