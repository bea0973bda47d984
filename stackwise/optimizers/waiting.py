"""Steps that wait to be dispatched together, which a small model spends most of its time on."""

import numpy as np

from stackwise.fastmath.types import Key, Tree
from stackwise.optimizers.base import Params
from stackwise.optimizers.step import Batch

MAX_STEPS = 32
_MAX_BATCH_BYTES = 2**17

Form = tuple[tuple[tuple[int, ...], np.dtype], ...]


def form_of(batch: Tree, learning_rate: Tree) -> Form | None:
    """Returns the shapes and dtypes of a batch that can wait: a small tuple of NumPy's arrays."""
    if type(batch) not in (tuple, list) or type(learning_rate) is not np.float32:
        return None
    n_bytes = 0
    for array in batch:
        if type(array) is not np.ndarray:
            return None
        n_bytes += array.nbytes
    return tuple([(x.shape, x.dtype) for x in batch]) if n_bytes <= _MAX_BATCH_BYTES else None


class WaitingSteps:
    """Copies of up to `MAX_STEPS` batches of one form, for steps with one key and one `params`."""

    def __init__(self, form: Form, params: Params, rng: Key) -> None:
        self.form, self.params, self.rng = form, dict(params), rng
        data = tuple(np.zeros((MAX_STEPS, *shape), dtype) for shape, dtype in form)
        self.batches = Batch(data, np.zeros(MAX_STEPS, np.int32), np.zeros(MAX_STEPS, np.float32))
        self.steps: list[int] = []

    def can_take(self, form: Form | None, params: Params, rng: Key) -> bool:
        """Tells whether a step may join these."""
        same_params = list(map(id, params.values())) == list(map(id, self.params.values()))
        return form == self.form and rng is self.rng and same_params

    def add(self, batch: Tree, step: int, learning_rate: np.float32) -> None:
        """Puts a step last in line."""
        i, (data, steps, rates) = len(self.steps), self.batches
        for rows, array in zip(data, batch, strict=True):
            rows[i] = array
        steps[i], rates[i] = step, learning_rate
        self.steps.append(step)
