"""The exceptions and warnings that programs may want to catch.

Each derives from the built-in class that fits it, so `except ValueError` works too.
"""

from typing import Any

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "ConfigError",
    "Diverged",
    "FolderInUse",
    "LayerError",
    "ModeWarning",
    "OptimizationWarning",
    "OutOfData",
    "TracedStateError",
    "TrainingWarning",
    "UnsupportedModuleError",
]


class CheckpointError(ValueError):
    """A checkpoint is damaged, is in an unknown format, or does not fit the model."""


class ConfigError(ValueError):
    """A mistake in a gin file or binding. The message starts with its file and line."""


class Diverged(FloatingPointError):
    """Training has produced numbers that are not finite.

    Its arguments are what happened and, if that was looked for, in which layer.
    """

    def __str__(self) -> str:
        debug = "" if self.args[1:] else "'debug' it names the layer, and with "
        return (
            f"{' '.join(self.args)} No checkpoint was replaced since. Lower the learning rate, or "
            "check the data; a new run in the same folder goes on from the last checkpoint. With "
            f"on_non_finite={debug}'skip' it leaves out such steps."
        )


class FolderInUse(RuntimeError):
    """Another run writes, or has written, to the run folder."""


class LayerError(Exception):
    """A layer failed. The original exception, if there was one, is the `__cause__`.

    Args:
        layer_name: The layer's path from the root of the model.
        function_name: The method that failed.
        caller: The `filename` and `lineno` at which the layer was made.
        input_signature: What the layer was given.
        traceback_string: What went wrong, and what to do about it.
    """

    def __init__(
        self,
        layer_name: str,
        function_name: str,
        caller: dict[str, Any],
        input_signature: object,
        traceback_string: str,
    ) -> None:
        super().__init__(layer_name)
        self._path, self._function_name, self._caller = layer_name, function_name, caller
        self._input_signature, self._problem = input_signature, traceback_string
        self.layers: list[Any] = []  # The layer that failed, and then those around it.

    @property
    def path(self) -> str:
        """The path of the layer that failed. It grows as the error leaves each enclosing layer."""
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        self._path = path

    @property
    def made_at(self) -> str | None:
        """The `file:line` at which the layer was made, if that is known."""
        return f"{self._caller['filename']}:{self._caller['lineno']}" if self._caller else None

    @property
    def message(self) -> str:
        """The whole text of the error."""
        from stackwise.shapes import (
            describe,  # It imports NumPy, which `import stackwise` must not.
        )

        lines = [
            self._problem,
            f"  layer:   {self.path} (in {self._function_name})",
            f"  inputs:  {describe(self._input_signature)}",
        ]
        if self.made_at:
            lines.append(f"  made at: {self.made_at}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        details = self._function_name, self._caller, self._input_signature, self._problem
        return LayerError, (self.path, *details)


class ArgumentError(LayerError, ValueError, TypeError, AssertionError):
    """A layer, a model, an optimizer or a data stage was given a bad argument.

    Catch it as a `ValueError`. Trax raises one of the other three for such mistakes, and programs
    that catch those go on working. If it is raised while a layer runs, it names that layer.
    """

    def __init__(self, problem: str) -> None:
        super().__init__("", "", {}, None, problem)
        self.args = (problem,)

    @property
    def message(self) -> str:
        """The whole text of the error."""
        return super().message if self.path else self._problem

    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentError, (self.message,)


class ModeWarning(UserWarning):
    """A layer seems to have fixed its mode in a way that `with_mode` cannot switch."""


class OptimizationWarning(UserWarning):
    """An optimization failed, so the model runs without it: with the same results, but slower."""


class OutOfData(RuntimeError):
    """A task's stream of batches has ended."""


class TracedStateError(RuntimeError):
    """State that was computed inside a transformation was about to be stored on a layer."""


class TrainingWarning(UserWarning):
    """Training or evaluation goes on, but learns less than it seems to, or gives a wrong figure."""


class UnsupportedModuleError(ImportError, NotImplementedError):
    """A module of Trax that Stackwise lacks was imported."""
