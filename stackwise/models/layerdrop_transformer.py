"""Transformer language models that skip whole blocks at random.

They map ids `[batch, length]` to logits, and take the arguments of `TransformerLM`. A block that
training skips is not computed. Devices that bind the axis 'batch' all skip the same blocks.
"""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from stackwise import layers as tl
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.models.parts import Parts

__all__ = [
    "EveryOtherLayerDropTransformerLM",
    "LargerThan",
    "LayerDropTransformerLM",
    "SkippingTransformerLM",
]


@configurable("trax.models")
def SkippingTransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    skip_fraction: float = 0.4,
) -> tl.Serial:
    """A language model that in training runs only its first blocks, a random number of them.

    Each call draws `n` uniformly below `n_layers / skip_fraction`, and runs block `i` if `i < n`.
    The other modes run every block.
    """
    parts = Parts(d_model, d_ff, n_heads, dropout, None, ff_activation, mode)
    # A fraction above 1 is fine: the last blocks are then never trained.
    rates = [(min(1.0, skip_fraction * i / n_layers), 0.0) for i in range(n_layers)]
    blocks = [
        _with_one_draw(parts, rates),
        tl.AssertShape("...ld,"),
        tl.Select([0], n_in=2),
        tl.AssertShape("...ld"),
    ]
    return _language_model(parts, vocab_size, max_len, blocks)


@configurable("trax.models")
def EveryOtherLayerDropTransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    skip_mode: Literal["even", "odd", "1half", "2half"] = "even",
    skip_fraction: float = 0.5,
    eval_skip_fraction: float = 0.0,
) -> tl.Serial:
    """Skips one half of its blocks, all together, in a share of its calls.

    `skip_mode` names that half: 'even' or 'odd', counting from 0, or '1half' or '2half'. The share
    is `skip_fraction` in training, and `eval_skip_fraction` in the other modes.
    """
    middle = (n_layers + 1) // 2
    halves = {
        "even": range(0, n_layers, 2),
        "odd": range(1, n_layers, 2),
        "1half": range(middle),
        "2half": range(middle, n_layers),
    }
    if skip_mode not in halves:
        raise ArgumentError(f"skip_mode must be one of {list(halves)}; got {skip_mode!r}.")
    rates = [
        (skip_fraction, eval_skip_fraction) if i in halves[skip_mode] else (0.0, 0.0)
        for i in range(n_layers)
    ]
    parts = Parts(d_model, d_ff, n_heads, dropout, None, ff_activation, mode)
    blocks = [_with_one_draw(parts, rates), tl.Select([0], n_in=2)]
    return _language_model(parts, vocab_size, max_len, blocks)


@configurable("trax.models")
def LayerDropTransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    mode: Mode = "train",
    ff_activation: Callable[[], tl.Layer] = tl.Relu,
    skip_fraction: float | Sequence[float] = 0.4,
    eval_skip_fraction: float | Sequence[float] | Literal["every_other"] = "every_other",
) -> tl.Serial:
    """Skips each block independently of the others (LayerDrop, Fan et al., 2019).

    The probability is `skip_fraction` in training, and `eval_skip_fraction` in the other modes;
    each is one number, or one per block. 'every_other' prunes the model instead: block `i` is left
    out if `i` is a multiple of `int(1 / skip_fraction)`. Pass 0 to evaluate with every block.
    """
    train_rates = _one_per_block("skip_fraction", skip_fraction, n_layers)
    if eval_skip_fraction == "every_other":
        eval_skip_fraction = [
            float(0 < rate <= 1 and i % int(1 / rate) == 0) for i, rate in enumerate(train_rates)
        ]
    eval_rates = _one_per_block("eval_skip_fraction", eval_skip_fraction, n_layers)
    parts = Parts(d_model, d_ff, n_heads, dropout, None, ff_activation, mode)
    blocks = [
        tl.AssertFunction("...ld->...ld", tl.Serial(_draw(), _Skippable(parts, *rates)))
        for rates in zip(train_rates, eval_rates, strict=True)
    ]
    return _language_model(parts, vocab_size, max_len, blocks)


def LargerThan(val: float) -> tl.PureLayer:
    """Computes `x > val`."""
    return tl.Fn("LargerThan", partial(_is_larger, threshold=val), traits=STOCK)


def _is_larger(x: Array, threshold: float) -> Array:
    return x > threshold


class _Skippable(tl.Cond):
    """Maps `(draw, x)` to `block(x)` if `draw` is above the mode's rate, and else to `x`."""

    traits = STOCK.replace(state="fixed")

    def __init__(self, parts: Parts, train_rate: float, eval_rate: float) -> None:
        for name, rate in {"skip_fraction": train_rate, "eval_skip_fraction": eval_rate}.items():
            if not 0 <= rate <= 1:
                raise ArgumentError(f"{name} must lie between 0 and 1; got {rate}.")
        block = tl.Serial(parts.decoder_block())
        super().__init__(LargerThan(train_rate), block, tl.Serial([]), name="Cond")
        self._train_rate, self._eval_rate = train_rate, eval_rate
        self.mode = checked_mode(parts.mode)

    def forward(self, xs: Tree) -> Array:
        draw, x = xs
        block = self.sublayers[1]
        rate = self._train_rate if self.mode == "train" else self._eval_rate
        if rate == 0:
            return block(x)
        if rate == 1:
            return x
        if self.mode == "train":
            return super().forward(xs)
        # The block runs either way: its caches must see every position, and cannot be made in
        # only one branch of a `cond`.
        return np.where(draw > rate, block(x), x)


def _draw() -> tl.Layer:
    return tl.RandomUniform(0.0, 1.0, (), sync=True)


def _with_one_draw(parts: Parts, rates: Sequence[tuple[float, float]]) -> Layers:
    """Maps `x` to `(y, draw)`, through skippable blocks that share one random draw.

    `rates` has each block's probability of being skipped, in training and in the other modes.
    """
    blocks = [tl.Serial(tl.Select([1, 0, 1]), _Skippable(parts, *pair)) for pair in rates]
    return [_draw(), tl.Swap(), [tl.AssertFunction("...ld,->...ld,", block) for block in blocks]]


def _language_model(parts: Parts, vocab_size: int, max_len: int, blocks: Layers) -> tl.Serial:
    model = tl.Serial(
        tl.ShiftRight(mode=parts.mode),
        parts.embedding(vocab_size),
        parts.positions(max_len),
        blocks,
        tl.LayerNorm(),
        tl.Dense(vocab_size),
    )
    return tl.AssertFunction("...l->...lv", model)


def _one_per_block(name: str, rates: float | Sequence[float] | str, n_layers: int) -> list[float]:
    if isinstance(rates, numbers.Real):
        return [float(rates)] * n_layers
    if not isinstance(rates, (list, tuple)) or len(rates) != n_layers:
        raise ArgumentError(f"{name} must be a number, or a list of {n_layers}; got {rates!r}.")
    return list(rates)
