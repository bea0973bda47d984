"""Learning-rate schedules: functions from the step, which starts at 1, to a rate.

They run on the host, so your own may be any Python function.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from stackwise.config import configurable
from stackwise.config.registry import suggestion

__all__ = [
    "constant",
    "multifactor",
    "piecewise_constant",
    "scaled_by_batch_size",
    "steps_in_epochs",
    "warmup",
    "warmup_and_rsqrt_decay",
    "warmup_cosine",
    "warmup_hold_decay",
]

Schedule: TypeAlias = Callable[[int], float]

_MODULE = "trax.supervised.lr_schedules"


class BodyAndTail:
    """A schedule that rises linearly to `body_value`, holds it, and may then follow `tail_fn`.

    The rise ends at step `body_start`, by default `tail_start`. From `tail_start` on, the rate is
    `tail_fn(step, tail_start, body_value)`. Programs for Trax read the attributes by these names.
    """

    def __init__(
        self,
        body_value: float,
        body_start: int | None = None,
        tail_start: int | None = None,
        tail_fn: Callable[[int, int, float], float] | None = None,
    ) -> None:
        if (body_start := tail_start if body_start is None else body_start) is None:
            raise ValueError("The schedule needs body_start, tail_start or both.")
        if tail_start is not None and tail_fn is None:
            raise ValueError("tail_start needs a tail_fn.")
        self._body_value, self._body_start = body_value, body_start
        self._tail_start, self._tail_fn = tail_start, tail_fn

    def __call__(self, step: int) -> float:
        if step < self._body_start:
            return self._body_value * (step / self._body_start)
        if self._tail_fn is None or self._tail_start is None or step < self._tail_start:
            return self._body_value
        return self._tail_fn(step, self._tail_start, self._body_value)


@configurable(_MODULE)
def constant(value: float) -> Schedule:
    """Gives `value` from step 1 on."""
    _require_at_least(0, value=value)
    return BodyAndTail(value, body_start=1)


@configurable(_MODULE)
def warmup(n_warmup_steps: int, max_value: float) -> Schedule:
    """Gives `max_value * min(1, step / (n_warmup_steps + 1))`."""
    _require_at_least(0, n_warmup_steps=n_warmup_steps, max_value=max_value)
    return BodyAndTail(max_value, body_start=n_warmup_steps + 1)


@configurable(_MODULE)
def warmup_and_rsqrt_decay(n_warmup_steps: int, max_value: float) -> Schedule:
    """Like `warmup`, and then gives `max_value * sqrt((n_warmup_steps + 1) / step)`."""
    _require_at_least(0, n_warmup_steps=n_warmup_steps, max_value=max_value)
    return BodyAndTail(max_value, tail_start=n_warmup_steps + 1, tail_fn=_rsqrt_decay)


@configurable(_MODULE)
def warmup_cosine(
    n_warmup_steps: int, max_value: float, total_steps: int, *, final_value: float = 0.0
) -> Schedule:
    """Rises linearly from 0 to `max_value`, then falls along half a cosine to `final_value`.

    The peak is at step `n_warmup_steps`, and `final_value` holds from `total_steps` on.
    """
    _require_at_least(
        0, n_warmup_steps=n_warmup_steps, max_value=max_value, final_value=final_value
    )
    _require_at_least(n_warmup_steps + 1, total_steps=total_steps)

    def schedule(step: int) -> float:
        if step < n_warmup_steps:
            return max_value * step / n_warmup_steps
        progress = min(1.0, (step - n_warmup_steps) / (total_steps - n_warmup_steps))
        return final_value + (max_value - final_value) * _half_cosine(progress)

    return schedule


@configurable(_MODULE)
def warmup_hold_decay(
    n_warmup_steps: int,
    max_value: float,
    total_steps: int,
    *,
    n_decay_steps: int,
    final_value: float = 0.0,
) -> Schedule:
    """Rises linearly from 0 to `max_value`, holds it, and falls linearly to `final_value`.

    The rise ends at step `n_warmup_steps`. The fall takes the last `n_decay_steps` of
    `total_steps`, and `final_value` holds from then on.

    >>> schedule = warmup_hold_decay(2, 1.0, 8, n_decay_steps=4)
    >>> [schedule(step) for step in range(1, 10)]
    [0.5, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    _require_at_least(
        0, n_warmup_steps=n_warmup_steps, max_value=max_value, final_value=final_value
    )
    _require_at_least(1, n_decay_steps=n_decay_steps)
    _require_at_least(n_warmup_steps + n_decay_steps, total_steps=total_steps)

    def schedule(step: int) -> float:
        if step < n_warmup_steps:
            return max_value * step / n_warmup_steps
        share_left = min(1.0, max(0, total_steps - step) / n_decay_steps)
        return final_value + (max_value - final_value) * share_left

    return schedule


@configurable(_MODULE)
def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """Gives `values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on.

    >>> schedule = piecewise_constant([10], [0.1, 0.01])
    >>> schedule(9), schedule(10)
    (0.1, 0.01)
    """
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"values needs {len(boundaries) + 1} entries, one more than boundaries.")
    if any(earlier >= later for earlier, later in itertools.pairwise(boundaries)):
        raise ValueError(f"boundaries must increase; got {list(boundaries)}.")
    return lambda step: values[bisect.bisect_right(boundaries, step)]


@configurable(_MODULE)
def multifactor(
    factors: str = "constant * linear_warmup * rsqrt_decay",
    constant: float = 0.1,
    warmup_steps: int = 400,
    decay_factor: float = 0.5,
    steps_per_decay: int = 20000,
    steps_per_cycle: int = 100000,
    second_constant: float = 0.01,
    second_constant_step: int = 10000,
    minimum: float = 0,
) -> Schedule:
    """Gives the product of the named `factors`, and at least `minimum`.

    | Factor | Value |
    | --- | --- |
    | `constant` | `constant` |
    | `two_constants` | `constant`, and `second_constant` from `second_constant_step` on |
    | `linear_warmup` | `min(1, step / warmup_steps)` |
    | `rsqrt_decay` | `1 / sqrt(max(step, warmup_steps))` |
    | `rsqrt_normalized_decay` | `sqrt(warmup_steps / max(step, warmup_steps))` |
    | `decay_every` | `decay_factor ** (step // steps_per_decay)` |
    | `cosine_decay` | after the warm-up, half a cosine from 1 to 0 in every `steps_per_cycle` |

    A `warmup_steps` of 0 means no warm-up.
    """
    known: dict[str, Schedule] = {
        "constant": lambda step: constant,
        "two_constants": lambda step: constant if step < second_constant_step else second_constant,
        "linear_warmup": lambda step: step / warmup_steps if step < warmup_steps else 1.0,
        "rsqrt_decay": lambda step: 1 / math.sqrt(max(step, warmup_steps, 1)),
        "rsqrt_normalized_decay": lambda step: math.sqrt(
            max(warmup_steps, 1) / max(step, warmup_steps, 1)
        ),
        "decay_every": lambda step: decay_factor ** (step // steps_per_decay),
        "cosine_decay": lambda step: _half_cosine(
            max(0, step - warmup_steps) % steps_per_cycle / steps_per_cycle
        ),
    }
    names = [name.strip() for name in factors.split("*")]
    for name in names:
        if name not in known:
            advice = suggestion(name, known) or f" Join any of these by '*': {', '.join(known)}."
            raise ValueError(f"factors has the unknown factor '{name}'.{advice}")
    # Only what the named factors read has to make sense.
    if {"constant", "two_constants"}.intersection(names):
        _require_at_least(0, constant=constant)
    if set(names) - {"constant", "two_constants", "decay_every"}:
        _require_at_least(0, warmup_steps=warmup_steps)
    if "decay_every" in names:
        _require_at_least(1, steps_per_decay=steps_per_decay)
    if "cosine_decay" in names:
        _require_at_least(1, steps_per_cycle=steps_per_cycle)
    return lambda step: max(minimum, math.prod(known[name](step) for name in names))


@configurable(_MODULE)
def steps_in_epochs(epochs: float | Sequence[float], n_examples: int, batch_size: int) -> Any:
    """Returns the steps that so many passes over the data take, for any schedule or for `train`.

    `batch_size` is that of all devices and processes together.

    >>> steps_in_epochs(0.5, 1000, 50), steps_in_epochs([30, 60], 1000, 64)
    (10, [469, 938])
    """
    _require_at_least(1, n_examples=n_examples, batch_size=batch_size)
    if isinstance(epochs, Sequence) and not isinstance(epochs, str):
        return [steps_in_epochs(each, n_examples, batch_size) for each in epochs]
    _require_at_least(0, epochs=epochs)
    return math.ceil(round(epochs * n_examples / batch_size, 6))


@configurable(_MODULE)
def scaled_by_batch_size(
    schedule: Schedule, batch_size: int, base_batch_size: int = 256
) -> Schedule:
    """Gives `schedule(step) * batch_size / base_batch_size`, for the batch of all devices."""
    _require_at_least(1, batch_size=batch_size, base_batch_size=base_batch_size)
    return lambda step: schedule(step) * batch_size / base_batch_size


def _rsqrt_decay(step: int, peak_step: int, max_value: float) -> float:
    return max_value * math.sqrt(peak_step / step)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _require_at_least(least: float, **values: float) -> None:
    for name, value in values.items():
        if value is None or isinstance(value, str) or value < least:
            raise ValueError(f"{name} must be a number, at least {least}; got {value!r}.")
