"""What a run shows: a progress bar on a terminal or in a notebook, and plain lines everywhere."""

import contextlib
import importlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import rich.progress
from rich.console import Console

from stackwise.inert_text import printable

_SECONDS_BETWEEN_REDRAWS = 0.2


class Display:
    """Writes to standard output, unless it `is_silent`."""

    def __init__(self, is_silent: bool = False) -> None:
        self._is_silent = is_silent
        self._bar: rich.progress.Progress | None = None
        self._cell: Any = None
        self._last_redraw = 0.0

    @contextlib.contextmanager
    def showing_progress(self, step: int, last_step: int) -> Iterator[None]:
        """Shows the bar inside a `with` block, if the output is a terminal or a notebook."""
        in_a_notebook = _is_in_a_notebook()
        if self._is_silent or not (in_a_notebook or sys.stdout.isatty()) or step >= last_step:
            yield
            return
        bar = rich.progress.Progress(
            rich.progress.TextColumn("step {task.completed}/{task.total}"),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}"),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("left"),
            console=Console(file=sys.stdout, soft_wrap=True),
            auto_refresh=False,
            transient=True,
        )
        bar.add_task("compiling", total=last_step, completed=step)
        self._bar = bar
        try:
            with self._in_the_cell() if in_a_notebook else bar:
                yield
        finally:
            self._bar = None

    @contextlib.contextmanager
    def _in_the_cell(self) -> Iterator[None]:
        """Shows HTML that is replaced in place, as rich's own way there needs widgets."""
        ipython = importlib.import_module("IPython.display")
        self._cell = ipython.display({"text/plain": "compiling"}, raw=True, display_id=True)
        try:
            yield
        finally:
            self._cell.update({"text/plain": ""}, raw=True)
            self._cell = None

    @property
    def is_due(self) -> bool:
        """Whether there is a bar, and it is time to redraw it."""
        return bool(self._bar) and time.monotonic() > self._last_redraw + _SECONDS_BETWEEN_REDRAWS

    def redraw(self, step: int, loss: float | None) -> None:
        """Moves the bar."""
        if self._bar is not None:
            task = self._bar.tasks[0]
            parts = [f"loss {loss:.4f}"] if loss is not None else []
            parts += [f"{task.speed:.1f} steps/s"] if task.speed else []
            self._bar.update(
                task.id, completed=step, description="  ".join(parts), refresh=not self._cell
            )
            if self._cell:
                left = [f"{task.time_remaining:.0f} s left"] if task.time_remaining else []
                text = ", ".join([f"step {step}/{task.total}", *parts, *left])
                html = f'<progress value="{step}" max="{task.total}"></progress> {text}'
                self._cell.update({"text/html": html, "text/plain": text}, raw=True)
            self._last_redraw = time.monotonic()

    def say(self, line: str) -> None:
        """Prints a line, above the bar if there is one."""
        if not self._is_silent:
            print(printable(line), flush=True)

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Prints one line for an evaluation."""
        hidden = ("/learning_rate", "/gradients_l2", "/weights_l2", "/steps_per_second")
        parts = [
            f"{name} {formatted(x)}" for name, x in metrics.items() if not name.endswith(hidden)
        ]
        if speed := metrics.get("train/steps_per_second"):
            parts.append(f"{speed:.1f} steps/s")
        self.say("  ".join([f"step {step:>6}", *parts]))


def _is_in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def formatted(value: float) -> str:
    """Returns a metric as it is shown."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
