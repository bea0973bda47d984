"""Turns the problems that steps have counted into warnings, each of which is given once."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from stackwise import fastmath
from stackwise.errors import TrainingWarning
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Tree
from stackwise.optimizers.rounding import ROUNDED_AWAY
from stackwise.optimizers.wrappers.from_optax import NO_UPDATES

_NO_LEARNING_RATE = (
    "The learning rate was 0, so nothing was learnt. If the schedule has ended, give it more steps."
)
NO_GRADIENTS = (
    "All gradients were 0, so nothing was learnt. Check that the loss weights are not all 0, and "
    "that the loss depends on the weights."
)
# How many steps in a row make these a problem. Schedules pass through 0, and warm up from it.
_PATIENCE = {_NO_LEARNING_RATE: 2, NO_GRADIENTS: 10, NO_UPDATES: 10, ROUNDED_AWAY: 10}


@dataclasses.dataclass
class _Streaks:
    first_step: int = 0  # Of the first streak that was long enough.
    n_steps: int = 0
    current: int = 0
    is_due: bool = False


class ProblemLog:
    """The problems of one trainer's steps, by the texts of their warnings."""

    def __init__(self) -> None:
        self._streaks: dict[str, _Streaks] = {}
        self._given: set[str] = set()

    def add(self, steps: Sequence[int], counts: Mapping[str, Sequence[float]]) -> None:
        """Takes in each problem's count in each of some steps."""
        for warning, values in counts.items():
            if warning in self._given or not (any(values) or warning in self._streaks):
                continue
            streaks = self._streaks.setdefault(warning, _Streaks())
            for step, count in zip(steps, values, strict=True):
                streaks.current = streaks.current + 1 if count else 0
                if streaks.is_due:
                    streaks.n_steps += bool(count)
                elif streaks.current:
                    streaks.first_step = step if streaks.current == 1 else streaks.first_step
                    streaks.n_steps = streaks.current
                    streaks.is_due = streaks.current >= _PATIENCE.get(warning, 1)

    def note_learning_rate(self, step: int, rate: Tree) -> None:
        """Takes in a step's rate, or its rates. It waits for none that a device computes."""
        if type(rate) is np.float32:
            is_zero = not rate
        else:
            rates = fastmath.tree_leaves(rate)
            is_zero = all(active().is_ready(x) and not np.asarray(x).any() for x in rates)
        self.add([step], {_NO_LEARNING_RATE: [is_zero]})

    def warn(self) -> None:
        """Gives the warnings that are due."""
        for warning, streaks in list(self._streaks.items()):
            if streaks.is_due:
                self._given.add(warning)
                del self._streaks[warning]
                more = f" and {streaks.n_steps - 1} more so far" if streaks.n_steps > 1 else ""
                when = f"In step {streaks.first_step}{more}"
                warnings.warn(f"{when}: {warning}", TrainingWarning, stacklevel=3)
