"""A moving average of the weights."""

from collections.abc import Sequence

from stackwise.checkpoints.averages import AVERAGE
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.base import OptimizerTraits, Params
from stackwise.optimizers.wrappers.base import AnyOptimizer, Update, Wrapper, inner_update


@configurable("trax.optimizers")
class MovingAverage(Wrapper):
    """Keeps an exponential moving average of the weights: those of `k` steps ago weigh `decay**k`.

    Training is not changed. `Loop` evaluates the average, and so do `loop.eval_model` and the
    commands that use a run. `init_from_file(..., averaged=True)` loads it. State is not averaged.
    """

    traits = OptimizerTraits(needs_the_final_weights=True)

    def __init__(self, optimizer: AnyOptimizer, decay: float = 0.999) -> None:
        super().__init__(optimizer)
        if not 0 < decay < 1:
            raise ValueError(f"decay must lie strictly between 0 and 1; got {decay}.")
        self._decay = decay

    def _init(self, weights: list[Array]) -> Sequence[Tree]:
        pairs = zip(weights, self._inner.tree_init(weights)[0], strict=True)
        return [
            {AVERAGE: w, "inner": inner, "total": np.zeros((), np.float32)} for w, inner in pairs
        ]

    def _update(
        self, step: Array, grads: list[Array], weights: list[Array], slots: Tree, params: Params
    ) -> Update:
        inner = [each["inner"] for each in slots]
        weights, inner, metrics = inner_update(self._inner, step, grads, weights, inner, params)

        def new_slots(old: Tree, w: Array, inner: Tree) -> Tree:
            total = self._decay * old["total"] + 1  # The sum of `decay**k` over the steps so far.
            average = old[AVERAGE] + (w - old[AVERAGE]) / total
            return {AVERAGE: average, "inner": inner, "total": total}

        return weights, list(map(new_slots, slots, weights, inner)), metrics
