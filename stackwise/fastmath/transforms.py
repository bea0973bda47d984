"""Control flow and function transformations, on the backend in use.

Arguments mean what they mean in JAX. A transformation belongs to the backend that was in use when
it was applied.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from stackwise import shapes
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import jit_is_disabled, under
from stackwise.fastmath.trees import tree_flatten
from stackwise.fastmath.types import Array, Function, Transformation, Tree


def cond(pred: Array, *args: Any, **kwargs: Any) -> Tree:
    """Runs one of two functions. Both must return the same shapes and dtypes.

    It has two signatures: `cond(pred, true_fun, false_fun, *operands)`, where one operand may be
    passed as `operand=`, and `cond(pred, true_operand, true_fun, false_operand, false_fun)`.
    """
    has_own_operands = "false_operand" in kwargs or (bool(args) and not callable(args[0]))
    if has_own_operands:
        return _cond_on_own_operands(pred, *args, **kwargs)
    return _cond_on_shared_operands(pred, *args, **kwargs)


def _cond_on_shared_operands(
    pred: Array, true_fun: Function, false_fun: Function, *operands: Tree, operand: Tree = ...
) -> Tree:
    if operand is not ...:  # None is a valid operand.
        operands = (*operands, operand)
    return active().cond(pred, true_fun, false_fun, *operands)


def _cond_on_own_operands(
    pred: Array, true_operand: Tree, true_fun: Function, false_operand: Tree, false_fun: Function
) -> Tree:
    return active().cond(
        pred, lambda x, _: true_fun(x), lambda _, x: false_fun(x), true_operand, false_operand
    )


def scan(
    f: Function,
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int = 1,
) -> tuple[Tree, Tree]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`; returns `carry, stacked ys`."""
    return active().scan(f, init, xs, length, reverse, unroll)


def map(f: Function, xs: Tree) -> Tree:
    """Applies `f` along the first axis of `xs`, one slice at a time."""
    return scan(lambda carry, x: (carry, f(x)), (), xs)[1]


def fori_loop(lower: Array, upper: Array, body_fn: Function, init_val: Tree) -> Tree:
    """Runs `value = body_fn(i, value)` for `i` in `range(lower, upper)`."""
    return active().fori_loop(lower, upper, body_fn, init_val)


def while_loop(condition: Function, body: Function, init: Tree) -> Tree:
    """Runs `value = body(value)` for as long as `condition(value)`. It has no gradient.

    XLA updates the value's arrays in place here, but copies them around a `cond` in a `fori_loop`.

    >>> int(while_loop(lambda x: x < 100, lambda x: 2 * x, 3))
    192
    """
    return active().while_loop(condition, body, init)


def jit(fun: Function, **options: Any) -> Function:
    """Compiles `fun`; `options` are those of `jax.jit`. The `numpy` backend returns `fun`."""
    return fun if jit_is_disabled() else active().jit(fun, **options)


def vmap(
    fun: Function, in_axes: Tree = 0, out_axes: Tree = 0, axis_name: Hashable = None
) -> Function:
    """Vectorises `fun` over an axis of its arguments."""
    return active().vmap(_declaring("vmap", fun), in_axes, out_axes, axis_name)


def pmap(fun: Function, axis_name: Hashable = None, **options: Any) -> Function:
    """Runs `fun` on one device per slice of the first axis; `options` are those of `jax.pmap`."""
    return active().pmap(fun, axis_name, **options)


def remat(fun: Function, **options: Any) -> Function:
    """Makes `fun` recompute its intermediate values for gradients, instead of storing them."""
    return active().remat(fun, **options)


def abstract_eval(f: Function) -> Function:
    """Turns a function of arrays into a function from their signatures to its result's."""

    def on_signatures(*args: Tree, **kwargs: Tree) -> Tree:
        signatures = shapes.signature((args, kwargs))
        return active().abstract_eval(lambda args, kwargs: f(*args, **kwargs), *signatures)

    return on_signatures


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
) -> Function:
    """Returns a function that gives `value, gradient`, or `(value, aux), gradient`."""
    return active().value_and_grad(_declaring("gradient", fun), argnums, has_aux, allow_int)


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
) -> Function:
    """Returns a function that gives the gradient of `fun`, or `gradient, aux`."""
    with_value = value_and_grad(fun, argnums, has_aux, allow_int=allow_int)

    @functools.wraps(fun, updated=())
    def gradient_only(*args: Tree, **kwargs: Tree) -> Tree:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_only


def vjp(fun: Function, *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `fun(*primals)`, a function from its gradient to theirs, and `aux` if it has one."""
    return active().vjp(_declaring("gradient", fun), *primals, has_aux=has_aux)


def custom_vjp(
    f: Function, f_fwd: Function, f_bwd: Function, nondiff_argnums: Sequence[int] = ()
) -> Function:
    """Gives `f` its own gradient.

    `f_fwd(*args)` returns `outputs, saved`, and `f_bwd(saved, output_gradient)` returns one
    gradient per argument, or None for zeros. As in Trax, `nondiff_argnums` makes no difference.
    """
    return active().custom_vjp(f, f_fwd, f_bwd)


def custom_grad(f_vjp: Function, f_original: Function) -> Function:
    """Gives `f_original` its own gradient, from one function in place of `custom_vjp`'s two.

    `f_vjp(*args)` returns the outputs, and a function from their gradient to a tuple with that of
    each argument. It runs again in the backward pass.
    """
    return custom_vjp(
        f_original,
        lambda *args: (f_vjp(*args)[0], args),
        lambda args, gradient: tuple(f_vjp(*args)[1](gradient)),
    )


def stop_gradient(x: Tree) -> Tree:
    """Returns `x`, and lets no gradient through."""
    return active().stop_gradient(x)


def is_traced(tree: Tree) -> bool:
    """Tells whether any leaf is a tracer, which is valid only inside its transformation."""
    return any(active().is_traced(leaf) for leaf in tree_flatten(tree))


def _declaring(transformation: Transformation, fun: Function) -> Function:
    """Wraps `fun`, so that the kernels in it know which transformation they run under."""

    @functools.wraps(fun, updated=())
    def declared(*args: Tree, **kwargs: Tree) -> Tree:
        with under(transformation):
            return fun(*args, **kwargs)

    return declared
