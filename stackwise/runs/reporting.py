"""Passes a run's metrics to its history, the display and the logs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from stackwise.fastmath.types import Array
from stackwise.runs.history import History, history_key
from stackwise.runs.logs import MetricLogs
from stackwise.runs.progress import Display


class SummaryWriter(Protocol):
    """A user's own destination for metrics, like Trax's `jaxboard.SummaryWriter`."""

    def scalar(self, tag: str, value: float, step: int, /) -> object: ...
    def image(self, tag: str, image: Array, step: int, /) -> object: ...


class Reporter:
    """Everywhere that a run's metrics go.

    Args:
        display: Shows them.
        aliases: Further names under which the history keeps some of them.
        event_folders: The subfolder for TensorBoard's events, by the start of a metric's name.
    """

    def __init__(
        self, display: Display, aliases: Mapping[str, str], event_folders: dict[str, str]
    ) -> None:
        self._display, self._aliases, self._event_folders = display, aliases, event_folders
        self._logs: MetricLogs | None = None

    def start_logs(self, folder: Path, step: int) -> None:
        """Logs to a folder from now on, for a run that goes on after `step`."""
        self.close_logs()
        self._logs = MetricLogs(folder, step, self._event_folders)

    def close_logs(self) -> None:
        """Closes the files, until the next metrics come."""
        if self._logs is not None:
            self._logs.close()

    def report(self, history: History, step: int, metrics: dict[str, float]) -> None:
        """Takes one evaluation."""
        for name, value in metrics.items():
            history.append(*history_key(name), step, value)
        for name, alias in self._aliases.items():
            if name in metrics:
                history.append(*history_key(alias), step, metrics[name])
        self._display.report(step, metrics)
        if self._logs is not None:
            self._logs.write(step, metrics)


def add_summary(
    history: History,
    step: int,
    values: Mapping[str, Array],
    writer: SummaryWriter | None,
    prefix: str,
    mode: str,
) -> dict[str, float]:
    """Implements `Loop.log_summary`, and returns the scalars."""
    scalars = {name: float(x) for name, x in values.items() if np.ndim(x) == 0}
    for name, value in scalars.items():
        history.append(mode, prefix + name, step, value)
    if writer is not None:
        for name, value in values.items():
            write = writer.scalar if name in scalars else writer.image
            write(prefix + name, value, step)
    return scalars
