"""Combinators that run one layer on slice after slice of their inputs."""

import functools
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer, PureLayer
from stackwise.base.binding import read, write_state
from stackwise.base.carrying import StateCarrier
from stackwise.base.compiled import problems
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.nesting import check_length
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.padding import padding_replaced, real_positions
from stackwise.combinators.serial import Serial
from stackwise.combinators.wrappers import Wrapper
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Tree


@configurable("trax.layers")
class Scan(Wrapper):
    """Runs `layer` on each slice along `axis`, handing some of its outputs to the next run.

    The layer maps `(*x_slices, *carry)` to `(*y_slices, *carry)`, with `n_carry` items of carry.
    `Scan` maps `(*xs, *first_carry)` to `(*ys, *last_carry)`. Slices are taken after swapping
    `axis` with axis 0, so for `axis >= 2` they are transposed. Each run has its own random key.

    Args:
        layer: The layer that computes one step.
        axis: The axis of `xs` and `ys` to step along.
        n_carry: How many of the last inputs and outputs are the carry.
        remat: Whether to recompute each step for gradients, to save memory.
        mode: In 'predict' mode, a call goes on from the carry that the last call ended with.
            The state is `(the layer's state, that carry)`.
        takes_mask: Whether a last input is a mask `[batch, length]`, for `axis=1`. Where it is 0,
            a row keeps its carry, and its `ys` are 0. The layer's own state changes at every step.
    """

    traits = STOCK.replace(state="cache")
    _takes_mask = False

    def __init__(
        self,
        layer: Layer,
        axis: int = 0,
        n_carry: int = 1,
        remat: bool = False,
        mode: Mode = "train",
        *,
        takes_mask: bool = False,
    ) -> None:
        super().__init__(layer)
        if not 0 <= n_carry <= min(layer.n_in - 1, layer.n_out):
            raise ArgumentError(
                f"Scan cannot have n_carry={n_carry} with a layer of {layer.n_in} input(s) and "
                f"{layer.n_out} output(s): the layer takes a slice and the carry, and returns the "
                "carry. Pass n_carry=0 if there is none."
            )
        self._axis, self._n_carry, self._remat = axis, n_carry, remat
        self.mode = checked_mode(mode)
        if takes_mask:
            if axis != 1:
                raise ArgumentError(f"A mask is [batch, length], so it needs axis=1; got {axis}.")
            self._takes_mask = True
            self._n_in += 1
            declare(self, takes_mask=True)

    def forward(self, inputs: Tree) -> Tree:
        inputs, mask = self._split_off_mask(inputs)
        xs, carry = self._split_off_carry(inputs)
        if self.mode == "predict" and not is_empty(read(self.own_state)):
            carry = tuple(read(self.own_state))
        if self._takes_mask:
            is_real = real_positions(mask, fastmath.tree_leaves(xs)[0])
            ys, carry = self._step_by_step(xs, carry, (is_real,))
            ys = fastmath.nested_map(lambda y: padding_replaced(y, is_real), ys)
        else:
            ys, carry = self._all_at_once(xs, carry) or self._step_by_step(xs, carry)
        if self.mode == "predict":
            write_state({self.own_state: carry})
        return as_stack(ys + carry)

    def _all_at_once(self, xs: Tree, carry: Tree) -> tuple[Tree, Tree] | None:
        """Lets a cell that has a faster way run over the whole sequence."""
        is_usual = (self._axis, self._n_carry, self._remat) == (1, 1, False)
        if not (is_usual and self.sublayer.traits.scans_itself and optimizations_are_on()):
            return None
        if len(shape := np.shape(xs[0])) != 3 or shape[1] == 0:
            return None
        results = self.sublayer.scan(*xs, *carry)  # type: ignore[attr-defined]
        return results and (results[:1], results[1:])

    def _step_by_step(self, xs: Tree, carry: Tree, masks: Tree = ()) -> tuple[Tree, Tree]:
        """Runs the layer on each slice. `masks` is a tuple, with one mask or none."""
        carrier, rng = StateCarrier(self.sublayer), self.rng
        call = problems.counted(carrier.call)

        def step(carried: Tree, current: Tree) -> Tree:
            carry, states = carried
            index, slices, masks = current
            key = fastmath.random.fold_in(rng, index)
            (outputs, states), counts = call(self.sublayer, as_stack(slices + carry), states, key)
            ys, new_carry = self._split_off_carry(outputs)
            if masks:
                new_carry = fastmath.nested_map_multiarg(
                    lambda new, old: padding_replaced(new, masks[0], old), new_carry, carry
                )
            return (new_carry, states), (ys, counts)

        xs, masks = self._swap_axes((xs, masks))
        indices = np.arange(fastmath.tree_leaves(xs)[0].shape[0], dtype=np.int32)
        (carry, states), (ys, counts) = fastmath.scan(
            fastmath.remat(step) if self._remat else step,
            (carry, carrier.read()),
            (indices, xs, masks),
        )
        carrier.write(states)
        problems.add(counts)
        return self._swap_axes(ys), carry

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        def of_one_slice(item: shapes.ShapeDtype) -> shapes.ShapeDtype:
            shape = list(item.shape)
            shape[self._axis] = shape[0]  # Swaps `axis` with axis 0, which is then dropped.
            return item.replace(shape=shape[1:])

        xs, carry = self._split_off_carry(self._split_off_mask(input_signature)[0])
        init_sublayer(self.sublayer, as_stack(fastmath.nested_map(of_one_slice, xs) + carry))

    def _split_off_mask(self, stack: Tree) -> tuple[Tree, Array | None]:
        items = as_items(stack)
        return (items[:-1], items[-1]) if self._takes_mask else (items, None)

    def _split_off_carry(self, stack: Tree) -> tuple[tuple[Tree, ...], tuple[Tree, ...]]:
        items = as_items(stack)
        n_sliced = len(items) - self._n_carry
        return items[:n_sliced], items[n_sliced:]

    def _swap_axes(self, arrays: Tree) -> Tree:
        return fastmath.nested_map(lambda x: np.swapaxes(x, self._axis, 0), arrays)

    def nest_state(self, sublayer_states: tuple[Tree, ...]) -> Tree:
        return sublayer_states[0], read(self.own_state)

    def unnest_state(self, state: Tree) -> tuple[Tree, Sequence[Tree]]:
        check_length(self, "state", state, 2)
        return state[1], state[:1]


@configurable("trax.layers")
def Chunk(layer: Layer, chunk_size: int, pass_unchunkable: bool = True) -> Layer:
    """Runs `layer` on `chunk_size` examples at a time, to save memory; 0 means all at once.

    A batch that does not divide into chunks runs whole, or is refused if not `pass_unchunkable`.
    """
    if chunk_size < 1:
        return layer
    split = functools.partial(_split_batch, size=chunk_size, may_pass=pass_unchunkable)
    to_chunks = functools.partial(fastmath.nested_map, split)
    from_chunks = functools.partial(fastmath.nested_map, _merge_chunks)
    return Serial(
        PureLayer(to_chunks, layer.n_in, layer.n_in, "ReshapeToChunks", traits=STOCK),
        Scan(layer, axis=0, n_carry=0, remat=True),
        PureLayer(from_chunks, layer.n_out, layer.n_out, "ReshapeFromChunks", traits=STOCK),
    )


def _split_batch(x: Array, size: int, may_pass: bool) -> Array:
    """Maps `[batch, ...]` to `[n_chunks, size, ...]`, or to one chunk if it does not divide."""
    if x.shape[0] % size == 0:
        return np.reshape(x, (x.shape[0] // size, size, *x.shape[1:]))
    if not may_pass:
        raise ValueError(f"The batch size {x.shape[0]} is no multiple of the chunk size {size}.")
    return x[None]


def _merge_chunks(x: Array) -> Array:
    return np.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
