"""Ways to print what flows through a pipeline."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

from stackwise import fastmath, shapes
from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import Example, run_stateless

__all__ = ["Log", "debug_pipeline"]


@configurable("trax.data")
def Log(n_steps_per_example: int = 1, only_shapes: bool = True) -> Stage:
    """Prints the first of every `n_steps_per_example` examples, or only its arrays' signatures."""
    if n_steps_per_example < 1:
        raise ValueError(f"n_steps_per_example must be at least 1; got {n_steps_per_example}.")

    def log(source: Iterator[Example]) -> Iterator[Example]:
        for i, example in enumerate(source):
            if i % n_steps_per_example == 0:
                print(fastmath.nested_map(_signature, example) if only_shapes else example)
            yield example

    return lambda stream: run_stateless(log, stream)


def _signature(item: object) -> object:
    return shapes.signature(item) if hasattr(item, "shape") else item


@configurable("trax.data.debug_data_pipeline", denylist=["f"])
def debug_pipeline(
    f: Stage,
    debug: bool = False,
    method: Literal["pow", "every"] = "pow",
    log_prefix: str | None = None,
) -> Stage:
    """Decorates a generator function so that, with `debug`, it prints examples that it yields.

    The method `'pow'` prints those numbered 1, 2, 4, 8..., and `'every'` prints all. Lines start
    with `log_prefix`, by default the function's name.
    """
    if not debug:
        return f
    if method not in ("pow", "every"):
        raise ValueError(f"method must be 'pow' or 'every'; got {method!r}.")

    @functools.wraps(f)
    def printing(*args: Any, **kwargs: Any) -> Iterator[Example]:
        for number, example in enumerate(f(*args, **kwargs), start=1):
            if method == "every" or number.bit_count() == 1:
                print(f"{log_prefix or printing.__name__} example[{number}] = {example!r}")
            yield example

    return printing
