"""Gradient accumulation."""

from collections.abc import Sequence
from typing import Any

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.distributed.layout import map_rows, n_rows
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import ordered_like
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.metrics.weighting import as_part_of_a_batch, noting_denominators
from stackwise.optimizers.base import OptimizerTraits
from stackwise.optimizers.rounding import in_full_precision
from stackwise.optimizers.wrappers.base import AnyOptimizer, Update, Wrapper, inner_update


@configurable("trax.optimizers")
class Accumulate(Wrapper):
    """Splits each step's batch into `n` parts, and runs them in turn, to save memory.

    The update equals that of the whole batch, whatever the loss weights are. A loss of your own
    must be a mean over the rows. A layer that spans the batch, such as `BatchNorm`, sees one part
    at a time, and state changes `n` times in a step. Part `i` has the rows `i, i + n, i + 2n...`.
    """

    def __init__(self, optimizer: AnyOptimizer, n: int) -> None:
        super().__init__(optimizer)
        if any(each.traits.splits_batches for each in self._inner.nested_optimizers()):
            raise ValueError("The optimizer accumulates already. Use one `Accumulate`.")
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"n must be a positive integer; got {n!r}.")
        self._n = n

    @property
    def traits(self) -> OptimizerTraits:  # type: ignore[override]
        return OptimizerTraits(is_per_array=self._inner.traits.is_per_array, splits_batches=True)

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        return tuple(self._inner.tree_init(weights)[0])

    def update_arrays(self, *arguments: Any) -> Update:
        if self.traits.is_per_array:
            return self._inner.update_arrays(*arguments)
        step, grads, weights, slots, params = arguments[:5]
        return inner_update(self._inner, step, grads, weights, slots, params)

    def compute_gradients(
        self, objective: Function, weights: Tree, state: Tree, batch: Tree, key: Key
    ) -> Tree:
        n, size = self._n, n_rows(batch)
        if size % n:
            raise ValueError(
                f"Accumulate cannot split {size} rows into n={n} parts. Make the batch size, or "
                f"with parallelism='per_device' that of each device, a multiple of {n}."
            )

        def part(i: Array) -> tuple[Tree, Key]:
            # Every n-th row, so that each part has some of every device's rows.
            rows = map_rows(lambda x: np.reshape(x, (size // n, n, *x.shape[1:]))[:, i], batch)
            return rows, fastmath.random.fold_in(key, i)

        def denominators(i: Array) -> list[Array]:
            """Returns the total weight of each mean that the objective takes on part `i`.

            This runs the model, but the compiler drops that work unless the totals depend on it.
            """
            with noting_denominators() as noted:
                objective(weights, state, *part(i))
            return [np.asarray(x, np.float32) for x in noted]

        # Every part divides by the mean denominator, so a part counts as much as its loss weights.
        mean_denominators = [np.mean(x) for x in fastmath.map(denominators, np.arange(n))]

        def part_objective(*arguments: Tree) -> Tree:
            with as_part_of_a_batch(n, mean_denominators):
                return objective(*arguments)

        def step(carry: Tree, i: Array) -> Tree:
            grad_sum, old_state = carry
            (loss, (new_state, metrics)), grads = self._inner.compute_gradients(
                part_objective, weights, old_state, *part(i)
            )
            grad_sum = fastmath.nested_map_multiarg(
                lambda a, b: a + in_full_precision(b), grad_sum, grads
            )
            return (grad_sum, ordered_like(old_state, new_state)), (loss, metrics)

        zeros = fastmath.nested_map(lambda w: np.zeros_like(in_full_precision(w)), weights)
        (grad_sum, state), results = fastmath.scan(step, (zeros, state), np.arange(n))
        loss, metrics = fastmath.nested_map(np.mean, results)
        return (loss, (state, metrics)), fastmath.nested_map(lambda g: g / n, grad_sum)
