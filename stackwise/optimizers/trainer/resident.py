"""Keeps the weights, the state and the slots in the compiled step's own form between steps.

Converting them costs more than a small model's step. So the trainer checks them out of their
variables, and any use of one of those variables checks them all in again. That is why no callback,
generator or checkpoint can tell.
"""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Iterator

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.optimizers.base import Optimizer
from stackwise.optimizers.trainer.step import CompiledStep, TrainState


@dataclasses.dataclass
class _Checkout:
    step: CompiledStep
    train_state: TrainState
    model_variables: list[Variable]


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
        if self._checkout is None:
            self._optimizer.slots_variable.sync()  # Another trainer may have it.
            train_state = step.packed(self.slots_variable.value)
            layers = [place.layer for place in walk(self._model)]
            variables = [each for layer in layers for each in (layer.own_weights, layer.own_state)]
            self._checkout = _Checkout(step, train_state, variables)
            for variable in (*variables, self.slots_variable, self._optimizer.slots_variable):
                variable.check_out(self.check_in)
        return self._checkout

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
            with self.in_use(checkout.step) as train_state:
                values, slots = checkout.step.unpacked(train_state)
        for variable in checkout.model_variables:
            variable.check_in(values.get(variable, ()))
        self.slots_variable.check_in(slots)
        self._optimizer.slots_variable.check_in(slots)
        self._checkout = None
