"""A run folder's logs of metrics: `metrics.jsonl` and TensorBoard's event files."""

import collections
import json
import math
from pathlib import Path
from typing import TypeAlias

from stackwise.checkpoints.files import append, content_of, replacing
from stackwise.runs import events
from stackwise.runs.history import history_key
from stackwise.text_files import read_lines

METRICS_FILE = "metrics.jsonl"
# The metrics that say how training goes, and not how good the model is.
DIAGNOSTICS = ("gradients_l2", "learning_rate", "steps_per_second", "weights_l2")

Curves: TypeAlias = dict[str, dict[int, float]]  # By metric, and then by step.


class MetricLogs:
    """Appends evaluations to the logs of a run that goes on after step `start`.

    Entries for later steps come from work that no checkpoint kept; the first write drops them.
    `subfolders` says where the events go, by the start of a metric's name.
    """

    def __init__(self, folder: Path, start: int, subfolders: dict[str, str]) -> None:
        self._folder, self._start, self._subfolders = folder, start, subfolders
        self._ends_cleanly = False
        self._event_files: dict[str, Path] = {}  # By subfolder.

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Logs one evaluation."""
        path = self._folder / METRICS_FILE
        if not self._ends_cleanly:
            _drop_lines_after(self._start, path)
        self._ends_cleanly = False  # If the disk is full, the next write drops the broken line.
        # JSON has no NaN or infinity.
        values = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        append(path, f"{json.dumps({'step': step, **values})}\n".encode())
        scalars: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for name, value in values.items():
            # Tasks have the same tags in folders of their own, so that they share charts.
            prefix = max(filter(name.startswith, self._subfolders), key=len, default="train/")
            _, tag = history_key(f"{name.partition('/')[0]}/{name.removeprefix(prefix)}")
            if value is not None:
                scalars[self._subfolders.get(prefix, "train")][tag.replace(" ", "_")] = value
        for subfolder, by_tag in scalars.items():
            content = events.scalars(step, by_tag)
            if subfolder not in self._event_files:
                self._event_files[subfolder] = events.new_file(self._folder / subfolder)
                content = events.start(self._start + 1) + content
            append(self._event_files[subfolder], content)
        self._ends_cleanly, self._start = True, step

    def close(self) -> None:
        """Ends the event files, whose last write may have failed; a later write starts new ones."""
        self._event_files.clear()


def read_curves(path: Path) -> Curves:
    """Returns what a `metrics.jsonl` holds, with NaN for a value that was not finite."""
    curves: Curves = {}
    for number, line in enumerate(read_lines(path), 1):
        try:
            values = json.loads(line)
            step = values.pop("step")
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            if line.strip() and line.endswith("\n"):  # Otherwise a run is still writing it.
                raise ValueError(
                    f"{path}:{number}: this is no line of metrics. Remove it."
                ) from error
            continue
        for name, value in values.items():
            curves.setdefault(name, {})[step] = math.nan if value is None else value
    return curves


def _drop_lines_after(step: int, path: Path) -> None:
    lines = content_of(path).splitlines(keepends=True)
    with replacing(path) as partial:
        partial.write_bytes(b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, LookupError, TypeError):  # The run was killed while it wrote this line.
        return math.inf
