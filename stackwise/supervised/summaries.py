"""Names a run's metrics, and passes them to the history, the display and the logs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stackwise.supervised.history import History, history_key
from stackwise.supervised.logs import MetricLogs
from stackwise.supervised.progress import Display
from stackwise.supervised.tasks import EvalTask, TrainTask


def metric_prefix(mode: str, tasks: Sequence[TrainTask | EvalTask], index: int) -> str:
    """Returns what the names of a task's metrics start with, such as `eval/` or `eval/1/`."""
    label = tasks[index].export_prefix or index
    return f"{mode}/{label}/" if label and len(tasks) > 1 else f"{mode}/"


class Summaries:
    """Everywhere that the metrics of these tasks go."""

    def __init__(
        self, tasks: Sequence[TrainTask], eval_tasks: Sequence[EvalTask], display: Display
    ) -> None:
        self.logs: MetricLogs | None = None
        self._display = display
        self._loss_names = {
            metric_prefix("train", tasks, i): x.loss_name for i, x in enumerate(tasks)
        }
        self._event_folders = _event_folders("train", tasks) | _event_folders("eval", eval_tasks)

    def start_logs(self, folder: Path, step: int) -> None:
        """Logs to a folder from now on, for a run that goes on after `step`."""
        self.close_logs()
        self.logs = MetricLogs(folder, step, self._event_folders)

    def close_logs(self) -> None:
        """Closes the files, until the next metrics come."""
        if self.logs is not None:
            self.logs.close()

    def add(self, history: History, step: int, metrics: dict[str, float]) -> None:
        """Takes one evaluation."""
        for name, value in metrics.items():
            history.append(*history_key(name), step, value)
        for prefix, loss_name in self._loss_names.items():
            if (loss := metrics.get(f"{prefix}loss")) is not None:
                history.append(*history_key(prefix + loss_name), step, loss)
        self._display.report(step, metrics)
        if self.logs is not None:
            self.logs.write(step, metrics)


def add_summary(
    history: History, step: int, values: Mapping[str, Any], writer: Any, prefix: str, mode: str
) -> dict[str, float]:
    """Implements `Loop.log_summary`, and returns the scalars."""
    scalars = {name: float(x) for name, x in values.items() if np.ndim(x) == 0}
    for name, value in scalars.items():
        history.append(mode, prefix + name, step, value)
    for name, value in values.items() if writer is not None else ():
        write = writer.scalar if name in scalars else writer.image
        write(prefix + name, value, step)
    return scalars


def _event_folders(mode: str, tasks: Sequence[TrainTask | EvalTask]) -> dict[str, str]:
    """Returns the folder for each task's TensorBoard events, by its prefix."""
    return {
        metric_prefix(mode, tasks, i): f"{task.export_prefix or i}/{mode}"
        if len(tasks) > 1
        else mode
        for i, task in enumerate(tasks)
    }
