"""Keeps the weights, the state and the slots in the compiled step's own form between steps.

Converting them costs more than a small model's step. So the trainer checks them out of their
variables, and any use of one of those variables checks them all in again. That is why no callback,
generator or checkpoint can tell.

Steps overwrite a large state in place. The user may hold the variables' arrays, so those are copied
first. All conversions go array by array, and so never need room for a second state.
"""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Iterator
from itertools import starmap

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.fastmath.backends import active
from stackwise.fastmath.heap import release_freed_memory
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import Optimizer
from stackwise.optimizers.trainer.step import CompiledStep, Metrics, TrainState
from stackwise.rewriting import Slices, joined

# For a smaller state, copying it after each use of the model costs more than it saves.
MIN_BYTES_IN_PLACE = 2**24
# Freed memory is otherwise kept for the next step, which need not fault it in again.
_MIN_BYTES_TO_RELEASE = 2**28


@dataclasses.dataclass
class _Checkout:
    step: CompiledStep
    train_state: TrainState
    model_variables: list[Variable]
    stacked: set[tuple[object, ...]]  # The positions of the arrays of scanned blocks.
    is_ready: bool = False  # Whether the step can take it, since it has no `Slices`.
    is_owned: bool = False  # Whether nobody else has its arrays.

    def convert(self, function: Callable[[Array, bool], Array]) -> None:
        """Replaces each leaf with `function(leaf, is_stacked)`, and frees it before the next."""
        self.is_ready = self.is_owned = False
        leaves = fastmath.tree_flatten(self.train_state)
        are_stacked = [False] * len(leaves)
        if self.stacked:
            are_stacked = [at in self.stacked for at, _ in leaves_with_positions(self.train_state)]
        is_huge = _size(leaves) >= _MIN_BYTES_TO_RELEASE
        self.train_state = fastmath.nested_map(lambda _: 0, self.train_state)
        try:
            for i, is_stacked in enumerate(are_stacked):
                leaves[i] = None if leaves[i] is None else function(leaves[i], is_stacked)
                if is_huge:
                    release_freed_memory(_size(leaves[i]))
        finally:  # If that was interrupted, each leaf is still there in one form or the other.
            self.train_state = fastmath.tree_unflatten(leaves, self.train_state)[0]


class ResidentState:
    """One trainer's `TrainState`. `flush` is called before a check-in, to take the queued steps."""

    def __init__(self, model: Layer, optimizer: Optimizer, flush: Callable[[], None]) -> None:
        # A copy of the optimizer's, since that may serve other trainers too.
        self.slots_variable = Variable(optimizer.slots)
        self.lock = threading.RLock()
        self._model, self._optimizer, self._flush = model, optimizer, flush
        self._backend = active()
        self._checkout: _Checkout | None = None
        self._is_in_use = False

    def check_out(self, step: CompiledStep) -> _Checkout:
        """Takes the values from their variables, in the form for `step`, unless it has them."""
        if self._checkout is not None and self._checkout.step is not step:
            self.check_in()
        checkout = self._checkout or self._taken_from_the_variables(step)
        if not checkout.is_ready:
            is_large = optimizations_are_on() and _size(checkout.train_state) >= MIN_BYTES_IN_PLACE
            own = self._backend.own_copy if is_large else lambda x: x
            if is_large or checkout.stacked:
                checkout.convert(lambda leaf, _: own(joined(leaf)))
            checkout.is_ready, checkout.is_owned = True, is_large
        return checkout

    def _taken_from_the_variables(self, step: CompiledStep) -> _Checkout:
        self._optimizer.slots_variable.sync()  # Another trainer may have it.
        train_state = step.packed(self.slots_variable.value)
        layers = [place.layer for place in walk(self._model)]
        variables = [each for layer in layers for each in (layer.own_weights, layer.own_state)]
        leaves = leaves_with_positions(train_state) if step.has_scans else ()
        stacked = {position for position, leaf in leaves if isinstance(leaf, Slices)}
        self._checkout = _Checkout(step, train_state, variables, stacked)
        for variable in (*variables, self.slots_variable, self._optimizer.slots_variable):
            variable.check_out(self.check_in)
        return self._checkout

    def run_one(self, step: CompiledStep, *arguments: Tree) -> tuple[TrainState, Metrics]:
        """Returns `step.run_one` of the state, which it may overwrite."""
        checkout = self.check_out(step)
        if not (checkout.is_owned and step.may_run_in_place(checkout.train_state, *arguments)):
            return step.run_one(checkout.train_state, *arguments)  # type: ignore[no-any-return]
        results: list[tuple[TrainState, Metrics]] = []
        try:  # No line of Python lies between the call and `extend`, so no Ctrl-C can.
            results.extend(starmap(step.run_in_place, [(checkout.train_state, *arguments)]))
        finally:
            if results:
                checkout.train_state = results[0][0]
        return results[0]

    @contextlib.contextmanager
    def in_use(self, step: CompiledStep) -> Iterator[TrainState]:
        """Yields the state for a call of `step`, during which nothing checks it in.

        Tracing a step reads only variables that it has bound, or that are empty.
        """
        train_state = self.check_out(step).train_state
        self._is_in_use = True
        try:
            yield train_state
        finally:
            self._is_in_use = False

    def replace(self, train_state: TrainState) -> None:
        """Keeps the result of a step."""
        assert self._checkout is not None
        self._checkout.train_state = train_state
        if not optimizations_are_on():
            self.check_in()

    def check_in(self) -> None:
        """Brings the model and the optimizer up to date."""
        with self.lock:
            if self._checkout is not None and not self._is_in_use:
                # The caller may be inside another layer's call, a trace or another backend.
                contextvars.Context().run(self._check_in)

    def _check_in(self) -> None:
        with fastmath.use_backend(self._backend.name), self._backend.outside_traces():
            self._flush()
            if (checkout := self._checkout) is None:
                return
            self._is_in_use = True
            try:
                if checkout.stacked:
                    checkout.convert(self._as_slices)
                values, slots = checkout.step.unpacked(checkout.train_state)
            finally:
                self._is_in_use = False
        for variable in checkout.model_variables:
            variable.check_in(values.get(variable, ()))
        self.slots_variable.check_in(slots)
        self._optimizer.slots_variable.check_in(slots)
        self._checkout = None

    def _as_slices(self, leaf: Array, is_stacked: bool) -> Array:
        is_joined = is_stacked and not isinstance(leaf, Slices)
        return Slices(self._backend.unstack(leaf)) if is_joined else leaf


def _size(tree: Tree) -> int:
    """Returns the number of bytes in a tree's arrays and `Slices`."""
    leaves = fastmath.tree_leaves(tree)
    return sum(
        _size(x.arrays) if isinstance(x, Slices) else getattr(x, "nbytes", 0) for x in leaves
    )
