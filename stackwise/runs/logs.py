"""A run folder's logs of metrics: `metrics.jsonl` and TensorBoard's event files."""

import json
import math
import os
from pathlib import Path
from typing import Any

from stackwise.checkpoints.files import replacing
from stackwise.runs.history import history_key

METRICS_FILE = "metrics.jsonl"


class MetricLogs:
    """Appends evaluations to the logs of a run that goes on after step `start`.

    Entries for later steps come from work that no checkpoint kept; the first write drops them.
    `subfolders` says where the events go, by the start of a metric's name.
    """

    def __init__(self, folder: Path, start: int, subfolders: dict[str, str]) -> None:
        self._folder, self._start, self._subfolders = folder, start, subfolders
        self._ends_cleanly = False
        self._writers: dict[str, Any] = {}

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Logs one evaluation."""
        path = self._folder / METRICS_FILE
        if not self._ends_cleanly:
            _drop_lines_after(self._start, path)
        self._ends_cleanly = False  # If the disk is full, the next write drops the broken line.
        # JSON has no NaN or infinity.
        values = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
            file.flush()
            os.fsync(file.fileno())  # No checkpoint may outlast a line from before it.
        for name, value in values.items():
            # Tasks have the same tags in folders of their own, so that they share charts.
            prefix = max(filter(name.startswith, self._subfolders), key=len, default="train/")
            _, tag = history_key(f"{name.partition('/')[0]}/{name.removeprefix(prefix)}")
            if value is not None:
                writer = self._writer(self._subfolders.get(prefix, "train"))
                writer.add_scalar(tag.replace(" ", "_"), value, step)
        for writer in self._writers.values():
            writer.flush()
        self._ends_cleanly, self._start = True, step

    def close(self) -> None:
        """Closes the event files; a later write opens new ones."""
        while self._writers:
            self._writers.popitem()[1].close()

    def _writer(self, subfolder: str) -> Any:
        if subfolder not in self._writers:
            import tensorboardX

            folder = self._folder / subfolder
            # Event files are named by the second, so a quick restart needs a suffix of its own.
            suffix = f".{len(list(folder.glob('events.*'))):04}"
            self._writers[subfolder] = tensorboardX.SummaryWriter(
                str(folder), purge_step=self._start + 1, filename_suffix=suffix
            )
        return self._writers[subfolder]


def _drop_lines_after(step: int, path: Path) -> None:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    with replacing(path) as partial:
        partial.write_bytes(b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, LookupError, TypeError):  # The run was killed while it wrote this line.
        return math.inf
