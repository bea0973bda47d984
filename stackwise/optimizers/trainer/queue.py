"""The step queue. A small model spends most of its time on dispatching steps one by one."""

import numpy as np

from stackwise.fastmath.types import Key, Tree
from stackwise.optimizers.base import Params
from stackwise.optimizers.trainer.step import StepInputs

MAX_STEPS = 32
_MAX_BATCH_BYTES = 2**17

BatchShapes = tuple[tuple[tuple[int, ...], np.dtype], ...]


def queueable_shapes(batch: Tree, learning_rate: Tree) -> BatchShapes | None:
    """Returns the shapes and dtypes of a small tuple of NumPy's arrays, and else None."""
    if type(batch) not in (tuple, list) or type(learning_rate) is not np.float32:
        return None
    n_bytes = 0
    for array in batch:
        if type(array) is not np.ndarray:
            return None
        n_bytes += array.nbytes
    return tuple([(x.shape, x.dtype) for x in batch]) if n_bytes <= _MAX_BATCH_BYTES else None


class StepQueue:
    """Copies of up to `MAX_STEPS` batches of one shape, for steps with one key and one `params`."""

    def __init__(self, shapes: BatchShapes, params: Params, rng: Key) -> None:
        self._shapes, self.params, self.rng = shapes, dict(params), rng
        batches = tuple(np.zeros((MAX_STEPS, *shape), dtype) for shape, dtype in shapes)
        steps, rates = np.zeros(MAX_STEPS, np.int32), np.zeros(MAX_STEPS, np.float32)
        self.inputs = StepInputs(batches, steps, rates)
        self.steps: list[int] = []

    def accepts(self, shapes: BatchShapes, params: Params, rng: Key) -> bool:
        """Tells whether a step may join the queue."""
        same_params = list(map(id, params.values())) == list(map(id, self.params.values()))
        return shapes == self._shapes and rng is self.rng and same_params

    def add(self, batch: Tree, step: int, learning_rate: np.float32) -> None:
        """Puts a step last in the queue."""
        i, (batches, steps, rates) = len(self.steps), self.inputs
        for rows, array in zip(batches, batch, strict=True):
            rows[i] = array
        steps[i], rates[i] = step, learning_rate
        self.steps.append(step)
