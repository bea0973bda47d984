"""Checks of input and output shapes, written like einsum specifications."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec

from stackwise.base import Layer
from stackwise.base.errors import layer_error, wrong_input_count
from stackwise.base.stack import as_items
from stackwise.base.traits import STOCK, portable
from stackwise.combinators import Serial
from stackwise.combinators.serial import with_check
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Tree

__all__ = ["AssertFunction", "AssertShape", "assert_shape"]

Parameters = ParamSpec("Parameters")

_AXIS = re.compile(r"\.\.\.|[a-zA-Z0-9]")


@configurable("trax.layers")
class AssertShape(Layer):
    """Passes its inputs on unchanged if their shapes match `spec`, which costs nothing under `jit`.

    Args:
        spec: One pattern per input, joined by commas, with one character per axis. A letter has
            the same size wherever it occurs, a digit is that size, and `...` is any number of
            axes, the same wherever it occurs. For example: `'bld,b11l'`.
        message: Added to the error.
        visible_layer: Whether `str` shows this layer's name.
    """

    traits = STOCK

    def __init__(self, spec: str, message: str | None = None, visible_layer: bool = False) -> None:
        self._spec, self._message = spec.replace(" ", ""), message
        patterns = self._spec.split(",")
        if any(_AXIS.sub("", pattern) or pattern.count("...") > 1 for pattern in patterns):
            raise ArgumentError(
                f"The shape spec {spec!r} may hold only letters, digits and one '...' per input."
            )
        super().__init__(len(patterns), len(patterns), "AssertShape" if visible_layer else "")

    def forward(self, xs: Tree) -> Tree:
        if len(as_items(xs)) != self.n_in:
            raise layer_error(self, "forward", xs, wrong_input_count(self, len(as_items(xs))))
        _check(self, xs, self._spec, as_items(xs), self._message)
        return xs


def _checked(specification: str, layer: Layer, message: str | None) -> Serial:
    """Puts a layer between two `AssertShape`s, and also makes their letters agree."""
    before, arrow, after = specification.partition("->")
    if not arrow:
        raise ArgumentError(f"The shape spec {specification!r} needs the form 'inputs->outputs'.")
    checked = Serial(AssertShape(before, message), layer, AssertShape(after, message), name=None)
    check = functools.partial(_check_both, specification.replace(" ", ""), message)
    return with_check(checked, check)


@portable
def _check_both(spec: str, message: str | None, layer: Serial, xs: Tree, outputs: Tree) -> None:
    """Checks the inputs and the outputs together, so that a letter has one size in both."""
    first, _, last = layer.sublayers
    _check(layer, xs, spec, as_items(xs)[: first.n_in] + as_items(outputs)[: last.n_in], message)


@configurable("trax.layers")
def AssertFunction(specification: str, layer: Layer, message: str | None = None) -> Serial:
    """Wraps `layer` in a check of its inputs and outputs, such as `'bld->bl'`; see `AssertShape`.

    The result's weights and state are `((), the layer's, ())`.
    """
    return _checked(specification, layer, message)


def assert_shape(
    specification: str,
) -> Callable[[Callable[Parameters, Layer]], Callable[Parameters, Serial]]:
    """Decorates a layer class or function, so that its layers come wrapped in `AssertFunction`."""

    def decorate(make_layer: Callable[Parameters, Layer]) -> Callable[Parameters, Serial]:
        @functools.wraps(make_layer, updated=())
        def make_checked_layer(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Serial:
            return _checked(specification, make_layer(*args, **kwargs), None)

        return make_checked_layer

    return decorate


def _check(layer: Layer, xs: Tree, spec: str, arrays: Tree, message: str | None) -> None:
    """Raises a `LayerError` about `layer` and its inputs `xs`, unless `arrays` match `spec`."""
    sizes: dict[str, tuple[int, ...]] = {digit: (int(digit),) for digit in "0123456789"}
    for pattern, array in zip(re.split(",|->", spec), arrays, strict=True):
        shape = tuple(getattr(array, "shape", ()))
        if mismatch := _mismatch(_AXIS.findall(pattern), shape, sizes):
            context = "" if pattern == spec else f" of '{spec}'"
            problem = f"Expected the shape '{pattern}'{context}, but got {shape}: {mismatch}."
            raise layer_error(layer, "forward", xs, f"{problem} {message or ''}".strip())


def _mismatch(
    axes: list[str], shape: tuple[int, ...], sizes: dict[str, tuple[int, ...]]
) -> str | None:
    """Says how `shape` breaks a pattern, if it does. Notes the sizes of new letters in `sizes`."""
    n_named = len(axes) - axes.count("...")
    n_unnamed = len(shape) - n_named
    if n_unnamed < 0 or (n_unnamed > 0 and "..." not in axes):
        or_more = " or more" if "..." in axes else ""
        return f"it has {len(shape)} axes instead of {n_named}{or_more}"
    for axis in axes:
        width = n_unnamed if axis == "..." else 1
        found, shape = shape[:width], shape[width:]
        if sizes.setdefault(axis, found) != found:
            return f"'{axis}' should be {list(sizes[axis])}, not {list(found)}"
    return None
