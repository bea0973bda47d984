"""Which checkpoints a step calls for."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from stackwise.runs.history import History, full_metric_name, history_key

StepPredicate: TypeAlias = Callable[[int], bool]


def at_first_and_every(n_steps: int | None) -> StepPredicate:
    """Returns a test for step 1 and the multiples of `n_steps`; with None or 0 it is never true."""
    return lambda step: bool(n_steps and (step == 1 or step % n_steps == 0))


def best_basename(word: str, metric: str) -> str:
    """Returns the name, without a suffix, of the 'lowest' or 'highest' checkpoint by a metric."""
    return f"{word}_{full_metric_name(metric).removeprefix('eval/').replace('/', '_')}"


class Retention:
    """Names the latest, the permanent and the best-so-far checkpoints."""

    def __init__(
        self,
        latest_at: StepPredicate,
        permanent_at: StepPredicate,
        low_metric: str | None,
        high_metric: str | None,
        known_metrics: Sequence[str],
    ) -> None:
        self._latest_at, self._permanent_at = latest_at, permanent_at
        # For each metric whose best value is kept: the file's prefix, and the sign that is lowered.
        extremes = [("lowest", low_metric, 1), ("highest", high_metric, -1)]
        self._watched = [(word, full_metric_name(m), sign) for word, m, sign in extremes if m]
        for _, metric, _ in self._watched:
            if metric not in known_metrics:
                raise ValueError(
                    f"Cannot keep the best checkpoint by {metric}, which this run does not "
                    f"measure. Choose from {', '.join(known_metrics)}."
                )

    def basenames_due(self, step: int, history: History) -> list[str]:
        """Returns the names, without a suffix, of the checkpoints to write after `step`."""
        names = [f"model_{step}"] if self._permanent_at(step) else []
        for word, metric, sign in self._watched:
            if _is_best(step, history.get(*history_key(metric)), sign):
                names.append(best_basename(word, metric))
        return [*names, "model"] if self._latest_at(step) else names


def _is_best(step: int, values: list[tuple[int, float]], sign: int) -> bool:
    if not values or values[-1][0] != step or math.isnan(values[-1][1]):
        return False
    return not any(sign * earlier <= sign * values[-1][1] for _, earlier in values[:-1])
