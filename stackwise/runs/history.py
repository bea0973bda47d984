"""The metrics of a run, over time."""

from typing import Any, Self


class History:
    """Lists of `(step, value)`, by mode ('train' or 'eval') and by metric.

    `Loop` uses Trax's names: `metrics/<name>` for metrics, and in 'train' mode `training/` followed
    by `loss`, `learning_rate`, `gradients_l2`, `weights_l2` or `steps per second`.
    """

    def __init__(self) -> None:
        self._values: dict[str, dict[str, list[tuple[int, float]]]] = {}

    def append(self, mode: str, metric: str, step: int, value: float) -> None:
        """Records one value."""
        self._values.setdefault(mode, {}).setdefault(metric, []).append((step, value))

    def get(self, mode: str, metric: str) -> list[tuple[int, float]]:
        """Returns the recorded `(step, value)` pairs, oldest first; none for an unknown metric."""
        return list(self._values.get(mode, {}).get(metric, ()))

    @property
    def modes(self) -> list[str]:
        """The modes that have values, sorted."""
        return sorted(self._values)

    def metrics_for_mode(self, mode: str) -> list[str]:
        """Returns the metrics that have values in `mode`, sorted."""
        return sorted(self._values.get(mode, ()))

    def to_dict(self) -> dict[str, Any]:
        """Returns the history in a form that JSON can hold."""
        return {
            "_values": {
                mode: {
                    name: [(int(s), float(v)) for s, v in pairs] for name, pairs in by_name.items()
                }
                for mode, by_name in self._values.items()
            }
        }

    @classmethod
    def from_dict(cls, json_object: dict[str, Any]) -> Self:
        """Undoes `to_dict`."""
        history = cls()
        for mode, by_name in json_object["_values"].items():
            for name, pairs in by_name.items():
                for step, value in pairs:
                    history.append(mode, name, step, value)
        return history

    def __str__(self) -> str:
        return str(self._values)


_TRAINING_NAMES = {
    "train/loss": "training/loss",
    "train/learning_rate": "training/learning_rate",
    "train/gradients_l2": "training/gradients_l2",
    "train/weights_l2": "training/weights_l2",
    "train/steps_per_second": "training/steps per second",
}


def history_key(name: str) -> tuple[str, str]:
    """Returns the mode and the metric under which a history keeps, for example, `eval/loss`."""
    mode, _, metric = name.partition("/")
    return mode, _TRAINING_NAMES.get(name, f"metrics/{metric}")


def full_metric_name(name: str) -> str:
    """Returns `eval/<name>` for a bare name or for Trax's `metrics/<name>`."""
    return name if name.startswith(("train/", "eval/")) else f"eval/{name.removeprefix('metrics/')}"
