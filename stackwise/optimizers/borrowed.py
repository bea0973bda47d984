"""Keeps a model's variables in the step's own form between steps, without anyone noticing."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.binding import Slot
from stackwise.base.paths import walk
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.types import Tree
from stackwise.optimizers.base import Optimizer
from stackwise.optimizers.step import Step, Variables

Result = TypeVar("Result")


class Borrowed:
    """Borrows the values of a model's and an optimizer's slots, and returns them on any use of one.

    Converting them costs more than a small model's step. `finish` is called before they go back, to
    take the steps that are still waiting.
    """

    def __init__(
        self, model: Layer, optimizer: Optimizer, slots: Tree, finish: Callable[[], None]
    ) -> None:
        self.slots = Slot(slots)  # The optimizer may serve other trainers too.
        self.lock = threading.RLock()
        self._model, self._optimizer, self._finish = model, optimizer, finish
        self._backend = active()
        self._held: tuple[Step, Variables, list[Slot]] | None = None
        self._is_updating = False

    def borrow(self, step: Step) -> Variables:
        """Returns the variables in the form that `step` takes, which they keep until given back."""
        if self._held is not None and self._held[0] is not step:
            self.give_back()
        if self._held is None:
            self._optimizer._kept_slots.value  # noqa: B018  (Ends another trainer's loan.)
            variables = step.packed(self.slots.value)
            layers = [place.layer for place in walk(self._model)]
            lent = [slot for each in layers for slot in (each._weights_slot, each._state_slot)]
            self._held = step, variables, lent
            for slot in (*lent, self.slots, self._optimizer._kept_slots):
                slot.lend(self.give_back)
        return self._held[1]

    def update(
        self, step: Step, call: Callable[[Step, Variables], tuple[Variables, Result]]
    ) -> Result:
        """Replaces the variables with the first result of `call`, and returns the second."""
        variables = self.borrow(step)
        self._is_updating = True
        try:
            variables, result = call(step, variables)
        finally:
            self._is_updating = False
        assert self._held is not None
        self._held = step, variables, self._held[2]
        if not optimizations_are_on():
            self.give_back()
        return result

    def give_back(self) -> None:
        """Brings the model and the optimizer up to date."""
        with self.lock:
            # Tracing a step reads only slots that it has bound, or that are empty.
            if self._held is not None and not self._is_updating:
                # The caller may be inside another layer's call, a trace or another backend.
                contextvars.Context().run(self._give_back)

    def _give_back(self) -> None:
        with fastmath.use_backend(self._backend.name), self._backend.outside_traces():
            self._finish()
            if self._held is None:
                return
            step, variables, lent = self._held
            self._is_updating = True
            try:
                values, slots = step.unpacked(variables)
            finally:
                self._is_updating = False
        for slot in lent:
            slot.give_back(values.get(slot, ()))
        self.slots.give_back(slots)
        self._optimizer._kept_slots.give_back(slots)
        self._held = None
