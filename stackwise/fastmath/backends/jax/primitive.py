"""Lets a computation have a native form, and keeps all of JAX's transformations working on it.

A call of native code can only be run, and only on one CPU. So an `Operation` is a primitive of JAX
that also holds a plain definition. First derivatives in reverse mode become another operation,
with native code of its own. Everything else is done to the plain definition: forward mode, higher
derivatives, `vmap`, sharding, export and other devices.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from stackwise.fastmath.backends import use_backend
from stackwise.fastmath.backends.jax.operation import Operation
from stackwise.fastmath.settings import without_optimizations
from stackwise.fastmath.types import Array, Function
from stackwise.shapes import ShapeDtype

_PRIMITIVE = jax.extend.core.Primitive("stackwise_kernel")
_PRIMITIVE.multiple_results = True


def apply(operation: Operation, *arrays: Array) -> Sequence[Array]:
    """Returns all the results of an operation."""
    results: Sequence[Array] = _PRIMITIVE.bind(*arrays, operation=operation)
    return results


def _plainly(operation: Operation, *arrays: Array) -> Sequence[Array]:
    """Runs the plain definition. That may be long after the call, so under settings of its own."""

    def run() -> Sequence[Array]:
        with use_backend("jax"), without_optimizations():
            return list(operation.plain(*arrays))

    return contextvars.Context().run(run)


def _result_of(operation: Operation, inputs: Sequence[Array], varies: Sequence[bool]) -> Function:
    """Returns the plain first result, as a function of the inputs that vary."""

    def result(*varying: Array) -> Array:
        return _plainly(operation, *_merged(varies, varying, inputs))[0]

    return result


def _selected(flags: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return [item for flag, item in zip(flags, items, strict=False) if flag]


def _merged(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Undoes `_selected`, with `others` in the remaining places."""
    each = iter(chosen)
    return [next(each) if flag else other for flag, other in zip(flags, others, strict=False)]


@dataclasses.dataclass(frozen=True)
class _Tangent(Operation):
    """Maps `(*inputs, *saved, *tangents)` to the tangent of the result. It is plain if it runs."""

    of: Operation
    varies: tuple[bool, ...]  # For each input, whether it has a tangent.

    def plain(self, *arrays: Array) -> Sequence[Array]:
        result, tangents = _result_of(self.of, arrays, self.varies), arrays[-sum(self.varies) :]
        return jax.jvp(result, _selected(self.varies, arrays), list(tangents))[1:]

    def native(self, *arrays: Array) -> Sequence[Array]:
        return _plainly(self, *arrays)

    def shapes(self, *arrays: Array) -> Sequence[ShapeDtype]:
        return self.of.shapes(*arrays[: len(self.varies)])[:1]


@dataclasses.dataclass(frozen=True)
class _Gradients(Operation):
    """The transpose of `_Tangent`: maps `(*inputs, *saved, dy)` to the inputs' gradients."""

    of: Operation
    varies: tuple[bool, ...]

    def plain(self, *arrays: Array) -> Sequence[Array]:
        result = _result_of(self.of, arrays, self.varies)
        gradients: Sequence[Array] = jax.vjp(result, *_selected(self.varies, arrays))[1](arrays[-1])
        return gradients

    def native(self, *arrays: Array) -> Sequence[Array]:
        assert self.of.gradients is not None
        return _selected(self.varies, self.of.gradients(self.varies, *arrays))

    def shapes(self, *arrays: Array) -> Sequence[ShapeDtype]:
        return _selected(self.varies, arrays)


def _abstract_eval(*arrays: Array, operation: Operation) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in operation.shapes(*arrays)]


def _run_eagerly(*arrays: Array, operation: Operation) -> Sequence[Array]:
    with jax.disable_jit(False):
        results: Sequence[Array] = _jitted(operation)(*arrays)
    return results


@functools.lru_cache(maxsize=256)
def _jitted(operation: Operation) -> Function:
    return jax.jit(functools.partial(apply, operation))


def _jvp(inputs: Sequence[Array], tangents: Sequence[Array], *, operation: Operation) -> Any:
    varies = tuple(type(t) is not ad.Zero and t.dtype != jax.float0 for t in tangents)
    if not any(varies) or operation.gradients is None:
        plain = functools.partial(_plainly, operation)
        return jax.jvp(plain, list(inputs), [ad.instantiate_zeros(t) for t in tangents])
    results = apply(operation, *inputs)
    arrays = *inputs, *operation.saved(*results), *_selected(varies, tangents)
    # Only native gradients read the further results, and nothing differentiates those.
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:]]
    return results, [*apply(_Tangent(operation, varies), *arrays), *zeros]


def _transpose(cotangents: Sequence[Array], *arrays: Array, operation: Operation) -> list[Array]:
    is_linear = [ad.is_undefined_primal(x) for x in arrays]
    cotangents = [ad.instantiate_zeros(each) for each in cotangents]
    if isinstance(operation, _Tangent):
        n_known = len(arrays) - sum(operation.varies)
        transposed = _Gradients(operation.of, operation.varies)
        gradients = [None] * n_known + [*apply(transposed, *arrays[:n_known], *cotangents)]
        return _merged(is_linear, _selected(is_linear, gradients), [None] * len(arrays))

    def linear(*unknown: Array) -> Sequence[Array]:
        return _plainly(operation, *_merged(is_linear, unknown, arrays))

    zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in _selected(is_linear, arrays)]
    return _merged(is_linear, jax.vjp(linear, *zeros)[1](cotangents), [None] * len(arrays))


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, operation: Operation) -> Any:
    results = jax.vmap(functools.partial(_plainly, operation), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _lower(context: Any, *arrays: Any, operation: Operation, on_cpu: bool) -> Any:
    module = context.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    is_native = on_cpu and is_alone and not module.lowering_parameters.for_export
    form = operation.native if is_native else functools.partial(_plainly, operation)
    return mlir.lower_fun(form, multiple_results=True)(context, *arrays)


_PRIMITIVE.def_abstract_eval(_abstract_eval)
_PRIMITIVE.def_impl(_run_eagerly)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_PRIMITIVE, functools.partial(_lower, on_cpu=True), platform="cpu")
