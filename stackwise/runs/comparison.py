"""Compares runs by their `config.gin` and `metrics.jsonl`. It opens no model."""

import dataclasses
import itertools
import math
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from stackwise.checkpoints.formats import SUFFIXES
from stackwise.inert_text import printable
from stackwise.runs import saved_config
from stackwise.runs.logs import DIAGNOSTICS, METRICS_FILE, Curves, read_curves
from stackwise.runs.progress import formatted
from stackwise.runs.retention import best_basename
from stackwise.storage import as_path, is_file

__all__ = ["Comparison", "compare"]

Value = TypeVar("Value")

_FEW_RUNS = 4
_WIDEST_CELL = 40
_GAP = "  "


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table. Each list has an entry per run, or None.

    Attributes:
        runs: The folders.
        settings: The values of each setting that differs, as gin writes them.
        metrics: Under 'last', the `step` and the metrics of the last evaluation. Under the name of
            a best checkpoint, such as 'lowest_loss', those at the best step by its metric.
    """

    runs: list[str]
    settings: dict[str, list[str | None]]
    metrics: dict[str, dict[str, list[float | None]]]

    def table(self, width: int = 100) -> str:
        """Returns a column for each run, or a row if they are many, in blocks that fit `width`."""
        parts = [run.rstrip(os.sep).rpartition(os.sep) for run in self.runs]
        are_siblings = len({parent for parent, _, _ in parts}) == 1
        rows = [["", *([name for _, _, name in parts] if are_siblings else self.runs)]]
        rows += [[name, *(x or "-" for x in values)] for name, values in self.settings.items()]
        rows += [
            [f"{moment}: {name}", *("-" if x is None else formatted(x) for x in values)]
            for moment, metrics in self.metrics.items()
            for name, values in metrics.items()
        ]
        rows = [list(map(printable, row)) for row in rows]
        if len(self.runs) > max(_FEW_RUNS, len(self.settings)):
            columns = [[re.sub(r"(?<=:) |(?<=\.)(?=\w+$)", "\n", x), *cells] for x, *cells in rows]
        else:
            columns = list(map(list, zip(*rows, strict=True)))
        blocks = list(_blocks(columns, width))
        if len(self.runs) > 1 and not self.settings:
            blocks.append(f"No setting in {saved_config.FILE_NAME} differs.")
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return self.table()


def compare(*folders: str | os.PathLike[str]) -> Comparison:
    """Returns the settings in which runs differ, beside their last and their best metrics.

    It imports nothing that a run's config names. A setting that a run had from Python has no
    saved value, and so counts as differing.
    """
    if not folders:
        raise ValueError("There is nothing to compare. Give the folders of some runs.")
    settings, moments = zip(*(_read_run(as_path(folder)) for folder in folders), strict=True)
    differing = {
        name: values
        for name, values in sorted(_by_name(settings).items())
        if len(set(values)) > 1 or saved_config.FROM_PYTHON in values
    }
    metrics = {name: _by_name([x or {} for x in each]) for name, each in _by_name(moments).items()}
    return Comparison(list(map(str, folders)), differing, metrics)


def _read_run(folder: Path) -> tuple[dict[str, str], dict[str, dict[str, float]]]:
    """Returns a run's settings, and its metrics at each moment of note."""
    config, log = folder / saved_config.FILE_NAME, folder / METRICS_FILE
    has_config, has_log = is_file(config), is_file(log)
    if not has_config and not has_log:
        raise FileNotFoundError(
            f"{folder} has neither {config.name} nor {log.name}. Give the folder of a run."
        )
    curves = read_curves(log) if has_log else {}
    moments = {name: _metrics_at(step, curves) for name, step in _steps_of_note(folder, curves)}
    return saved_config.read_settings(config) if has_config else {}, moments


def _steps_of_note(folder: Path, curves: Curves) -> Iterator[tuple[str, int]]:
    """Yields the last step, and the best by each metric that the run keeps a checkpoint for."""
    if curves:
        yield "last", max(map(max, curves.values()))
    for metric, points in curves.items():
        steps = [step for step, value in points.items() if not math.isnan(value)]
        for word, best in (("lowest", min), ("highest", max)):
            name = best_basename(word, metric)
            if steps and any(is_file(folder / (name + suffix)) for suffix in SUFFIXES):
                yield name, best(steps, key=points.__getitem__)


def _metrics_at(step: int, curves: Curves) -> dict[str, float]:
    shown = (name for name in curves if step in curves[name] and not name.endswith(DIAGNOSTICS))
    return {"step": step} | {name: curves[name][step] for name in shown}


def _by_name(runs: Sequence[Mapping[str, Value]]) -> dict[str, list[Value | None]]:
    return {name: [run.get(name) for run in runs] for name in itertools.chain(*runs)}


def _blocks(columns: list[list[str]], width: int) -> Iterator[str]:
    """Yields tables of the first column and as many others as fit. Long cells are wrapped."""
    widest = min(_WIDEST_CELL, max(10, (width - len(_GAP)) // 2))
    names, *others = (_column(cells, widest) for cells in columns)
    block = [names]
    for column in others:
        if len(block) > 1 and len(_GAP.join(x[0][0] for x in [*block, column])) > width:
            yield _joined(block)
            block = [names]
        block.append(column)
    yield _joined(block)


def _column(cells: list[str], widest: int) -> list[list[str]]:
    """Returns the lines of each cell, all equally wide. The first cell is underlined."""
    wrapped = [
        [line for part in cell.split("\n") for line in textwrap.wrap(part, widest)] or [""]
        for cell in cells
    ]
    width = max(map(len, itertools.chain(*wrapped)))
    wrapped.insert(1, ["-" * width])
    return [[line.ljust(width) for line in cell] for cell in wrapped]


def _joined(columns: list[list[list[str]]]) -> str:
    lines = []
    for cells in zip(*columns, strict=True):
        for i in range(max(map(len, cells))):
            lines.append(_GAP.join(x[i] if i < len(x) else " " * len(x[0]) for x in cells).rstrip())
    return "\n".join(lines)
