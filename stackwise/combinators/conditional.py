"""Combinators that decide at run time which layers run."""

import functools
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import read, write_state
from stackwise.base.carrying import StateCarrier
from stackwise.base.errors import layer_error
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode, has_own_caches
from stackwise.base.nesting import check_length
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK
from stackwise.combinators.serial import (
    Layers,
    Serial,
    apply_on_stack,
    init_on_stack,
    require_layer,
)
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.collectives import same_on_all_devices
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Key, Tree


def _run_either(condition: Array, true: Layer, false: Layer | None, inputs: Tree, rng: Key) -> Tree:
    """Runs `true` or `false`, where None is the identity. The other layer keeps its state."""
    carrier = StateCarrier(true, false) if false else StateCarrier(true)

    def run(layer: Layer | None, inputs: Tree, states: list[Tree]) -> Tree:
        if layer is None:
            return as_items(inputs), states
        outputs, new_states = carrier.call(layer, inputs, states, rng)
        # Both branches of a traced `cond` must return state of the same structure.
        if has_own_caches(layer) and active().current_trace() is not None:
            pairs = zip(states, new_states, strict=True)
            if any(is_empty(old) and not is_empty(new) for old, new in pairs):
                raise ValueError(
                    "A layer that may be skipped cannot make its caches on its first call. Call "
                    "`init` on the predict view first, which keeps the weights."
                )
        return as_items(outputs), new_states

    outputs, states = fastmath.cond(
        condition,
        lambda *operands: run(true, *operands),
        lambda *operands: run(false, *operands),
        inputs,
        carrier.read(),
    )
    carrier.write(states)
    return as_stack(outputs)


def _in_backend_dtypes(signature: shapes.Signature) -> shapes.Signature:
    """Returns the signature in the dtypes that the backend computes in, such as 32 bits for 64."""
    return fastmath.abstract_eval(as_items)(signature)


@configurable("trax.layers")
class Cond(Layer):
    """Runs the layer `true` if `cond` gives a true scalar, and otherwise the layer `false`.

    Only the chosen layer is computed. `cond` takes its inputs from the top of the stack, and the
    chosen layer takes those below. `true` and `false` must give the same shapes and dtypes. By
    default, `false` does nothing.
    """

    traits = STOCK

    def __init__(
        self, cond: Layer, true: Layer, false: Layer | None = None, name: str | None = None
    ) -> None:
        cond, true = require_layer(cond), require_layer(true)
        if cond.n_out != 1:
            raise ArgumentError(
                f"Cond's `cond` must have one output; {cond.name} has {cond.n_out}."
            )
        true_counts = (true.n_in, true.n_out)
        if false is None:
            false_counts = (true.n_in, true.n_in)
        else:
            false = require_layer(false)
            false_counts = (false.n_in, false.n_out)
        if true_counts != false_counts:
            raise ArgumentError(
                "Cond's `true` and `false` need the same (n_in, n_out); got "
                f"{true_counts} and {false_counts}."
            )
        super().__init__(cond.n_in + true.n_in, true.n_out, name)
        self._sublayers = [cond, true, Serial([]) if false is None else false]

    def forward(self, xs: Tree) -> Tree:
        cond, true, false = self.sublayers
        condition, *inputs = as_items(apply_on_stack(cond, xs, cond, "forward"))
        key = fastmath.random.fold_in(self.rng, 0)  # The keys in `cond` may stem from `self.rng`.
        return _run_either(condition, true, false, as_stack(inputs), key)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        cond, true, false = self.sublayers
        inputs = as_stack(as_items(init_on_stack(cond, input_signature))[1:])
        if_true, if_false = init_sublayer(true, inputs), init_sublayer(false, inputs)
        if as_items(if_true) != as_items(if_false):
            raise ValueError(
                f"`true` gives {shapes.describe(if_true)} and `false` gives "
                f"{shapes.describe(if_false)}. Make both give the same shapes and dtypes."
            )


@configurable("trax.layers")
class SkippingSerial(Serial):
    """A `Serial` that, in training, runs only its first layers, a random number of them.

    Each training call draws `n` uniformly between `n_layers * max(0, 1 - step / warmup)` and
    `n_layers / skip_fraction`, and runs sublayer `i` if `i < n`. A skipped layer is not computed
    and keeps its state. Devices that bind the axis 'batch' all make the same draw. In other modes
    every layer runs. The state is `(step, the sublayers' states)`.

    Args:
        layers: Layers that leave the stack's shapes and dtypes as they are, such as `Residual`
            blocks. Lists are flattened, so wrap each block of several layers in a `Serial`.
        skip_fraction: After the warm-up, the share of calls whose `n` is below `n_layers`.
            0 runs every layer.
        skipping_warmup_steps: The number of calls over which skipping sets in; 0 for none.
        mode: 'train', or any other to run every layer.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(
        self,
        *layers: Layers,
        skip_fraction: float = 0.4,
        skipping_warmup_steps: int = 20_000,
        mode: Mode = "train",
        sublayers: Sequence[Layers] = (),
    ) -> None:
        if not 0 <= skip_fraction <= 1:
            raise ArgumentError(f"skip_fraction must lie between 0 and 1; got {skip_fraction}.")
        if skipping_warmup_steps < 0:
            raise ArgumentError(f"skipping_warmup_steps is negative: {skipping_warmup_steps}.")
        super().__init__(layers or sublayers, name=None)
        self._skip_fraction = skip_fraction
        self._warmup_steps = skipping_warmup_steps
        self.mode = checked_mode(mode)

    def forward(self, xs: Tree) -> Tree:
        if self.mode != "train":
            return super().forward(xs)
        step = read(self.own_state)
        step = np.zeros((), np.int32) if is_empty(step) else step
        write_state({self.own_state: step + 1})
        if self._skip_fraction == 0:
            return super().forward(xs)

        draw_key, *keys = fastmath.random.split(self.rng, 1 + len(self.sublayers))
        n_to_run = self._draw_n_to_run(step, same_on_all_devices(draw_key))
        for i, (layer, key) in enumerate(zip(self.sublayers, keys, strict=True)):
            run_or_skip = functools.partial(_run_either, i < n_to_run, layer, None, rng=key)
            xs = apply_on_stack(layer, xs, run_or_skip, "forward")
        return xs

    def _draw_n_to_run(self, step: Array, key: Key) -> Array:
        n_layers, low = len(self.sublayers), 0.0
        if self._warmup_steps:
            progress = np.asarray(step).astype(np.float32) / self._warmup_steps
            low = n_layers * np.maximum(0.0, 1.0 - progress)
        return fastmath.random.uniform(key, minval=low, maxval=n_layers / self._skip_fraction)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        for layer in self.sublayers:
            after = init_on_stack(layer, input_signature)
            if _in_backend_dtypes(after) != _in_backend_dtypes(input_signature):
                problem = (
                    f"This layer changes the stack to {shapes.describe(after)}, so it cannot be "
                    "skipped. Move it out of the SkippingSerial, or group it in a `Serial` with "
                    "the layers that restore the shapes."
                )
                raise layer_error(layer, "init", input_signature, problem)
        write_state({self.own_state: np.zeros((), np.int32)})

    def nest_state(self, sublayer_states: tuple[Tree, ...]) -> Tree:
        return read(self.own_state), sublayer_states

    def unnest_state(self, state: Tree) -> tuple[Tree, Sequence[Tree]]:
        check_length(self, "state", state, 2)
        return state[0], state[1]
