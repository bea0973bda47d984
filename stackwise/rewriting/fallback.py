"""The one way back from a rewritten model to the original."""

import warnings
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from stackwise.errors import LayerError, OptimizationWarning


class Program(Protocol):
    """Compiled code for a model, which may have been rewritten."""

    @property
    def is_rewritten(self) -> bool: ...
    def plain(self) -> Self:
        """Returns the same program for the original model."""


AnyProgram = TypeVar("AnyProgram", bound=Program)
Result = TypeVar("Result")


def with_fallback(
    run: Callable[[AnyProgram], Result], program: AnyProgram
) -> tuple[AnyProgram, Result]:
    """Returns the program to use from now on, and the result of `run`, which must change nothing.

    If a rewritten model fails, the original runs. If that fails too, the fault is in the model, and
    the error names the user's own layer. Otherwise it was in the rewriting, and there is a warning.
    """
    try:
        return program, run(program)
    except Exception as error:
        if not program.is_rewritten:
            raise
        cause = error.__cause__ if isinstance(error, LayerError) and error.__cause__ else error
    plain = program.plain()
    result = run(plain)
    first_line = str(cause).strip().partition("\n")[0]
    warnings.warn(
        "The model runs without scanned blocks and a fused loss, which gives the same results with "
        f"more time or memory. With them it failed: {type(cause).__name__}: {first_line}",
        OptimizationWarning,
        stacklevel=2,
    )
    return plain, result
