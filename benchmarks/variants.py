"""Stackwise models that are compared with each other, and not with a peer."""

from collections.abc import Callable

import jax
import numpy as np

from benchmarks.architectures import GPT
from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.fastmath.types import Tree

Branches = list[list[tl.Layer]]  # Those of one Transformer block: attention, then feed-forward.

_LAYERS_PER_LEVEL = 20
_INPUTS = np.ones((2, 8), np.float32)


def _flat(n_layers: int) -> tl.Layer:
    return tl.Serial([[tl.Dense(8), tl.Relu()] for _ in range(n_layers // 2)])


def _nested(n_layers: int) -> tl.Layer:
    """The depth of nesting grows with the number of layers, which shows up quadratic costs."""
    model = _flat(_LAYERS_PER_LEVEL)
    for _ in range(n_layers // _LAYERS_PER_LEVEL - 1):
        model = tl.Serial(_flat(_LAYERS_PER_LEVEL), model)
    return model


CHAINS = {"flat": _flat, "nested": _nested}


def init(chain: tl.Layer) -> None:
    jax.block_until_ready(chain.init(shapes.signature(_INPUTS)))


def trace(chain: tl.Layer) -> None:
    jax.make_jaxpr(chain.pure_fn)(_INPUTS, chain.weights, chain.state, fastmath.random.get_prng(0))


def attention_gradients(length: int) -> jax.stages.Lowered:
    """Returns the gradients of one layer of causal attention, ready to compile."""
    layer, x = tl.CausalAttention(256, n_heads=4), np.ones((2, length, 256), np.float32)
    weights, state = layer.init(shapes.signature(x))

    def loss(weights: Tree, x: jax.Array) -> jax.Array:
        return layer.pure_fn(x, weights, state, layer.rng)[0].sum()

    return jax.jit(jax.grad(loss, (0, 1))).lower(weights, x)


def _ordinary(blocks: list[Branches]) -> list[tl.Layer]:
    return [tl.Serial([tl.Residual(branch) for branch in block]) for block in blocks]


def _remat(blocks: list[Branches]) -> list[tl.Layer]:
    return [tl.Remat(block) for block in _ordinary(blocks)]


def _reversible(blocks: list[Branches]) -> list[tl.Layer]:
    halves = [
        [tl.ReversibleHalfResidual(branch), tl.ReversibleSwap()]
        for block in blocks
        for branch in block
    ]
    return [tl.Dup(), tl.ReversibleSerial(halves), tl.Add()]


BLOCKS = {"ordinary": _ordinary, "remat": _remat, "reversible": _reversible}


def gpt(spec: GPT, join: Callable[[list[Branches]], list[tl.Layer]]) -> tl.Layer:
    """Builds a GPT without dropout, whose residual branches are put together by `join`."""
    blocks = [
        [
            [tl.LayerNorm(), tl.CausalAttention(spec.d_model, spec.n_heads)],
            [tl.LayerNorm(), tl.Dense(spec.d_ff), tl.Gelu(), tl.Dense(spec.d_model)],
        ]
        for _ in range(spec.n_layers)
    ]
    return tl.Serial(
        tl.ShiftRight(),
        tl.Embedding(spec.vocab_size, spec.d_model),
        tl.PositionalEncoding(spec.length),
        join(blocks),
        tl.LayerNorm(),
        tl.Dense(spec.vocab_size),
    )
