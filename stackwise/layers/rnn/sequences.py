"""Recurrent layers, from `[batch, length, depth]` to `[batch, length, n_units]`.

In predict mode, each call goes on from the carry that the last one ended with.

With `takes_mask`, a last input is a mask that is 0 at padding: `[batch, length]`, such as the token
ids themselves, or what `PaddingMask` gives. Padding may lie anywhere. It leaves the carry as it is
and gives outputs of 0, so each row gets what it would get alone. The mask is used up, and the
weights are the same as without it. A masked `LSTM` goes step by step, without its native kernel.
"""

import math
from functools import partial

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Branch, Parallel, Scan, Select, Serial, Split
from stackwise.combinators.padding import padding_replaced, real_positions
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.activation_fns import Sigmoid
from stackwise.layers.core import Dense
from stackwise.layers.rnn.cells import GRUCell, InnerSRUCell, LSTMCell


@configurable("trax.layers")
def MakeZeroState(depth_multiplier: int = 1, *, n_units: int | None = None) -> PureLayer:
    """Maps `[batch, length, depth]` to zeros `[batch, depth_multiplier * (n_units or depth)]`."""
    return Fn(
        "MakeZeroState", partial(_zeros, multiplier=depth_multiplier, n_units=n_units), traits=STOCK
    )


def _zeros(x: Array, multiplier: int, n_units: int | None) -> Array:
    if len(x.shape) != 3:
        raise ValueError(
            f"Expected [batch, length, depth], but got {x.shape}. Token ids must pass through an "
            "`Embedding` first."
        )
    return np.zeros((x.shape[0], multiplier * (n_units or x.shape[-1])), np.float32)


@configurable("trax.layers")
def LSTM(
    n_units: int,
    mode: Mode = "train",
    return_state: bool = False,
    initial_state: bool = False,
    *,
    takes_mask: bool = False,
) -> Serial:
    """Runs an `LSTMCell` along the sequence, from a carry of zeros.

    With `initial_state`, a second input is the first carry, `[batch, 2 * n_units]`. With
    `return_state`, a second output is the last carry. With `takes_mask`, a last input is
    `[batch, length]`, and the positions where it is 0 are skipped.
    """
    lstm = Serial(
        [] if initial_state else Branch([], MakeZeroState(2, n_units=n_units)),
        Scan(LSTMCell(n_units), axis=1, n_carry=1, mode=mode, takes_mask=takes_mask),
        [] if return_state else Select([0], n_in=2),
        name=f"LSTM_{n_units}",
        sublayers_to_print=[],
    )
    return declare(lstm, takes_mask=takes_mask)


@configurable("trax.layers")
def GRU(n_units: int, mode: Mode = "train", *, takes_mask: bool = False) -> Serial:
    """Runs a `GRUCell` along the sequence, from a carry of zeros.

    With `takes_mask`, a second input is `[batch, length]`; the positions where it is 0 are skipped.
    """
    gru = Serial(
        Branch([], MakeZeroState(1, n_units=n_units)),
        Scan(GRUCell(n_units), axis=1, n_carry=1, mode=mode, takes_mask=takes_mask),
        Select([0], n_in=2),
        name=f"GRU_{n_units}",
        sublayers_to_print=[],
    )
    return declare(gru, takes_mask=takes_mask)


@configurable("trax.layers")
def ScanSRUCell(mode: Mode, monkey_patched_mask: None = None) -> Scan:
    """Runs `InnerSRUCell` along the sequence. `monkey_patched_mask` must be None."""
    if monkey_patched_mask is not None:
        raise NotImplementedError("monkey_patched_mask is not supported. Leave it out.")
    return Scan(InnerSRUCell(), axis=1, n_carry=1, mode=mode)


@configurable("trax.layers")
def SRU(
    n_units: int, activation: Layer | None = None, mode: Mode = "train", *, takes_mask: bool = False
) -> Serial:
    """A simple recurrent unit, whose matrix product is outside the loop over positions.

    The input's depth must be `n_units`. It computes:

        r, f, z = split(x @ w + b), with a sigmoid on r and f
        c[t] = f * c[t - 1] + (1 - f) * z
        y = r * activation(c) + (1 - r) * sqrt(3) * x

    With `takes_mask`, a second input is `[batch, length]`; the positions where it is 0 are skipped.
    """
    sigmoid = Sigmoid()
    if takes_mask:
        forget = Fn("Fn", _forget_inputs_and_padding, n_out=4, traits=STOCK)
    else:
        forget = Fn("Fn", _forget_inputs, n_out=3, traits=STOCK)
    sru = Serial(
        Branch(Dense(3 * n_units), []),
        Split(3, -1),  # r, f, z, x
        Parallel(sigmoid, sigmoid),
        forget,  # (1 - f) * z, f, r, x
        Parallel([], [], Branch(MakeZeroState(1), [])),  # (1 - f) * z, f, zeros, r, x
        ScanSRUCell(mode),
        Select([0], n_in=2),  # c, r, x
        activation,
        Fn("FinalSRUGate", _highway, traits=STOCK),
        name=f"SRU_{n_units}",
        sublayers_to_print=[],
    )
    return declare(sru, takes_mask=takes_mask)


def _forget_inputs(r: Array, f: Array, z: Array) -> Tree:
    return (1 - f) * z, f, r


def _forget_inputs_and_padding(r: Array, f: Array, z: Array, x: Array, mask: Array) -> Tree:
    """At padding, `f = 1` keeps the carry, and `r = x = 0` gives an output of 0."""
    is_real = real_positions(mask, x)
    r, z, x = (padding_replaced(each, is_real) for each in (r, z, x))
    return *_forget_inputs(r, padding_replaced(f, is_real, 1), z), x


def _highway(c: Array, r: Array, x: Array) -> Array:
    if x.shape != c.shape:
        raise ValueError(
            f"An SRU's n_units ({c.shape[-1]}) must be its input's depth ({x.shape[-1]})."
        )
    return r * c + (1 - r) * math.sqrt(3) * x
