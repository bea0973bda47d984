"""Code that `Loop` calls while it trains."""

from __future__ import annotations

import math
import re
import warnings
from typing import TYPE_CHECKING

from stackwise.checkpoints.formats import find_checkpoint
from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.decoding.text import sample_text
from stackwise.fastmath.types import Tree
from stackwise.runs.history import full_metric_name, history_key
from stackwise.runs.retention import best_basename
from stackwise.storage import as_path

if TYPE_CHECKING:
    from stackwise.supervised.training import Loop

__all__ = ["EarlyStopping", "PrintSample", "TrainingStepCallback"]


class TrainingStepCallback:
    """The base class of callbacks; override the hooks that you need.

    Give `Loop` an instance, or a function (such as the class) that makes one from the loop. In a
    hook, `self.loop.metrics` has the latest metrics, `self.loop.model.weights` may be assigned, and
    `self.loop.stop()` ends the run.
    """

    def __init__(self, loop: Loop | None = None) -> None:
        if isinstance(loop, (str, int, float)):
            raise TypeError(f"A callback's first argument is the loop. Pass {loop!r} by keyword.")
        self._loop = loop

    @property
    def loop(self) -> Loop:
        """The loop that calls this callback."""
        if self._loop is None:
            raise RuntimeError("This callback has no loop yet. Pass it to `Loop(callbacks=[...])`.")
        return self._loop

    @loop.setter
    def loop(self, loop: Loop) -> None:
        self._loop = loop

    def call_at(self, step: int) -> bool:
        """Tells whether to call `on_step_begin` and `on_step_end` for this step."""
        return True

    def on_step_begin(self, step: int) -> None:
        """Runs before the step."""

    def on_step_end(self, step: int) -> None:
        """Runs after the step, and before its evaluation and checkpoint."""

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """Runs after each evaluation, with what `metrics.jsonl` gets."""

    def on_run_end(self, step: int) -> None:
        """Runs when `Loop.run` has finished or was stopped, after the last checkpoint."""


@configurable("trax.supervised.callbacks")
class EarlyStopping(TrainingStepCallback):
    """Stops the run once `patience` evaluations in a row have not improved on the best so far.

    It reads the loop's history, so it goes on counting after a resume.

    Args:
        loop: Set by `Loop`.
        metric: A name from `metrics.jsonl`; `eval/` may be left out.
        patience: The number of evaluations to wait.
        min_delta: An improvement must be greater than this.
        higher_is_better: Needed unless the name tells, as those of losses and accuracies do.
        restore_best: Whether `Loop.run` ends by giving the model the weights and state that had the
            best evaluation. With an `output_dir` they are kept in `lowest_<metric>.safetensors` or
            `highest_<metric>.safetensors`, and the checkpoint `model` stays that of the last step.
    """

    def __init__(
        self,
        loop: Loop | None = None,
        *,
        metric: str = "eval/loss",
        patience: int = 3,
        min_delta: float = 0.0,
        higher_is_better: bool | None = None,
        restore_best: bool = False,
    ) -> None:
        super().__init__(loop)
        if patience < 1:
            raise ValueError(f"patience must be at least 1; got {patience}.")
        self._metric = full_metric_name(metric)
        self._patience, self._min_delta = patience, min_delta
        if higher_is_better is None:
            higher_is_better = _is_better_when_higher(metric)
        self._sign = -1 if higher_is_better else 1
        self._restores_best = restore_best
        self._basename = best_basename("highest" if higher_is_better else "lowest", metric)
        self._best: tuple[Tree, Tree] | None = None  # Weights and state, in a loop with no folder.

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if not self.loop.history.get(*history_key(self._metric)):
            raise ValueError(
                f"EarlyStopping.metric is {self._metric}, which is not measured. Choose from "
                f"{', '.join(metrics)}."
            )
        if self._restores_best and step == self._best_step():
            if self.loop.output_dir is None:
                self._best = self.loop.eval_model.weights, self.loop.eval_model.state
            else:
                self.loop.save_checkpoint(self._basename)
        if reason := self.reason_to_stop():
            self.loop.stop(reason)

    def on_run_end(self, step: int) -> None:
        if not self._restores_best or (best_step := self._best_step()) is None:
            return
        folder = self.loop.output_dir
        if self._best is not None:
            self.loop.update_weights_and_state(*self._best)
        elif folder is not None and (path := find_checkpoint(as_path(folder), self._basename)):
            self.loop.update_weights_and_state(*self.loop.model.init_from_file(path, averaged=True))
        else:
            warnings.warn(
                f"The best weights, those of step {best_step}, are from before restore_best was "
                "set, and were not kept. The model has the last ones.",
                stacklevel=2,
            )
            return
        self.loop.say(f"The model has the weights of step {best_step} again, the best.")

    def _best_step(self) -> int | None:
        values = self.loop.history.get(*history_key(self._metric))
        ranked = [(self._sign * value, step) for step, value in values if not math.isnan(value)]
        return min(ranked)[1] if ranked else None

    def reason_to_stop(self) -> str | None:
        """Says why the run should end, if its history gives a reason."""
        best, n_waited = math.inf, 0
        for _, value in self.loop.history.get(*history_key(self._metric)):
            is_better = self._sign * value < best - self._min_delta
            best, n_waited = (self._sign * value, 0) if is_better else (best, n_waited + 1)
        if n_waited < self._patience:
            return None
        return f"{self._metric} has not improved in {n_waited} evaluation(s)"


def _is_better_when_higher(metric: str) -> bool:
    is_score = bool(re.search("accuracy|fscore|neg_log_perplexity", metric, re.IGNORECASE))
    if is_score == bool(re.search("loss|entropy", metric, re.IGNORECASE)):
        raise ValueError(f"The name of the metric {metric!r} is unclear; set `higher_is_better`.")
    return is_score


@configurable("trax.supervised.callbacks")
class PrintSample(TrainingStepCallback):
    """When the run ends, prints `prompt` and up to `max_tokens` that a language model adds.

    Tokens are bytes, unless there is a `tokenizer`. Under `train`, that of the inputs serves.
    """

    def __init__(
        self,
        loop: Loop | None = None,
        *,
        prompt: str = "",
        max_tokens: int = 300,
        temperature: float = 0.8,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        super().__init__(loop)
        self._prompt, self._max_tokens, self._temperature = prompt, max_tokens, temperature
        self._tokenizer = tokenizer

    def on_run_end(self, step: int) -> None:
        saved = run_files.current_files().value(run_files.TOKENIZER)
        tokenizer = self._tokenizer or (saved and tokenizer_from(saved))
        options = self._prompt, self._max_tokens, self._temperature, step
        pieces = sample_text(self.loop.eval_model, *options, tokenizer=tokenizer)
        self.loop.say(f"\nA sample from the model:\n\n{self._prompt}{''.join(pieces)}")
