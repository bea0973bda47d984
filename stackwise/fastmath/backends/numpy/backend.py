"""The `numpy` backend."""

import math
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import scipy.special

from stackwise import shapes
from stackwise.fastmath.backends.mapped_axes import common_length, map_with_axes
from stackwise.fastmath.backends.numpy import threefry
from stackwise.fastmath.backends.protocol import Collective, IndexOperation, Operations, Pooling
from stackwise.fastmath.trees import nested_map, stack_leaves
from stackwise.fastmath.types import Array, DType, Function, Index, Key, Pairs, Shape, Tree


class NumpyBackend(Operations):
    """Runs models forward, one operation at a time, so that any debugger can follow them."""

    name = "numpy"
    numpy: ModuleType = np
    special: ModuleType = scipy.special

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        # A stable sort of the reversed row, reversed again, puts the first of equal values first.
        from_the_end = np.argsort(x[..., ::-1], axis=-1, kind="stable")[..., ::-1][..., :k]
        indices = (x.shape[-1] - 1 - from_the_end).astype(np.int32)
        return np.take_along_axis(x, indices, axis=-1), indices

    def index_apply(self, operation: IndexOperation, x: Array, index: Index, y: Array) -> Array:
        result = np.array(x)
        if operation == "set":
            result[index] = y
        else:
            ufuncs: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
            ufuncs[operation].at(result, index, y)
        return result

    def dynamic_slice(self, x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
        return x[_block_slices(x.shape, starts, sizes)]

    def dynamic_update_slice(self, x: Array, update: Array, starts: Sequence[Array]) -> Array:
        return self.index_apply("set", x, _block_slices(x.shape, starts, update.shape), update)

    def conv(
        self,
        x: Array,
        w: Array,
        strides: Shape,
        padding: Pairs,
        x_dilation: Shape,
        w_dilation: Shape,
    ) -> Array:
        x, w = _dilate(x, (1, *x_dilation, 1)), _dilate(w, (*w_dilation, 1, 1))
        windows = _windows(x, w.shape[:-2], strides, padding, 0)
        return np.tensordot(windows, np.moveaxis(w, -2, 0), w.ndim - 1)

    def pool(self, kind: Pooling, x: Array, window: Shape, strides: Shape, padding: Pairs) -> Array:
        windows = _windows(x, window, strides, padding, x.min() if kind == "max" else 0)
        return getattr(np, kind)(windows, axis=tuple(range(-len(window), 0)))

    def make_key(self, seed: int) -> Key:
        return np.array([0, seed % 2**32], np.uint32)

    def split(self, key: Key, num: int) -> Array:
        return threefry.split(key, num)

    def fold_in(self, key: Key, data: Array) -> Key:
        return threefry.fold_in(key, data)

    def raw_key(self, key: Key) -> Key:
        return np.asarray(key)

    def uniform(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
        return threefry.uniform(key, shape, dtype, low, high)

    def randint(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array:
        return threefry.randint(key, shape, dtype, low, high)

    def normal(self, key: Key, shape: Shape, dtype: DType) -> Array:
        above_minus_one = -1.0 + max(float(ml_dtypes.finfo(dtype).epsneg), 2.0**-24)
        return _normal_from_uniform(self.uniform(key, shape, dtype, above_minus_one, 1.0))

    def truncated_normal(self, key: Key, low: float, high: float, shape: Shape) -> Array:
        ends = (math.erf(end / math.sqrt(2)) for end in (low, high))
        return np.clip(_normal_from_uniform(self.uniform(key, shape, np.float32, *ends)), low, high)

    def cond(self, pred: Array, if_true: Function, if_false: Function, *operands: Tree) -> Tree:
        return if_true(*operands) if pred else if_false(*operands)

    def scan(
        self, f: Function, init: Tree, xs: Tree, length: int | None, reverse: bool, unroll: int
    ) -> tuple[Tree, Tree]:
        n_steps = common_length(xs, 0, length)
        carry, ys = init, [None] * n_steps
        for i in reversed(range(n_steps)) if reverse else range(n_steps):
            carry, ys[i] = f(carry, _slice(xs, 0, i))
        return carry, stack_leaves(ys)

    def fori_loop(self, lower: Array, upper: Array, body: Function, init: Tree) -> Tree:
        value = init
        for i in range(lower, upper):
            value = body(i, value)
        return value

    def while_loop(self, condition: Function, body: Function, init: Tree) -> Tree:
        value = init
        while condition(value):
            value = body(value)
        return value

    def jit(self, f: Function, **options: Any) -> Function:
        return f

    def vmap(self, f: Function, in_axes: Tree, out_axes: Tree, axis_name: Hashable) -> Function:
        def mapped(*args: Tree) -> Tree:
            outputs = [f(*_slice(args, in_axes, i)) for i in range(common_length(args, in_axes))]
            return map_with_axes(stack_leaves(outputs), out_axes, _move_first_axis)

        return mapped

    def remat(self, f: Function, **options: Any) -> Function:
        return f

    def abstract_eval(self, f: Function, *signatures: Tree) -> Tree:
        zeros = nested_map(lambda item: np.zeros(item.shape, item.dtype), signatures)
        with np.errstate(all="ignore"):  # Only the shapes matter.
            return shapes.signature(f(*zeros))

    def value_and_grad(
        self, f: Function, argnums: int | Sequence[int], has_aux: bool, allow_int: bool
    ) -> Function:
        _unsupported("compute gradients (grad, value_and_grad)")

    def vjp(self, f: Function, *primals: Tree, has_aux: bool) -> tuple[Any, ...]:
        _unsupported("compute gradients (vjp)")

    def custom_vjp(self, f: Function, forward: Function, backward: Function) -> Function:
        return f

    def stop_gradient(self, x: Tree) -> Tree:
        return x

    def is_traced(self, x: Array) -> bool:
        return False

    def current_trace(self) -> object:
        return None

    def pmap(self, f: Function, axis_name: Hashable, **options: Any) -> Function:
        _unsupported("run on several devices (pmap)")

    def collective(self, name: Collective, *args: Any, **options: Any) -> Tree:
        _unsupported(f"work across devices ({name})")

    def axis_is_bound(self, axis_name: Hashable) -> bool:
        return False

    def device_count(self, local: bool) -> int:
        return 1

    def move(self, x: Tree, to_cpu: bool) -> Tree:
        return nested_map(np.asarray, x)

    def spread(self, x: Tree, n_devices: int, split: bool) -> Tree:
        return x

    def is_ready(self, x: Array) -> bool:
        return True


def _unsupported(action: str) -> NoReturn:
    raise NotImplementedError(f"The 'numpy' backend cannot {action}. Use the 'jax' backend.")


def _normal_from_uniform(x: Array) -> Array:
    """Maps numbers that are uniform in `(-1, 1)` to standard normal ones."""
    return np.asarray(math.sqrt(2) * scipy.special.erfinv(x.astype(np.float64)), x.dtype)


def _block_slices(shape: Shape, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    """As in JAX, a negative start counts from the end, and is then clamped so the block fits."""
    slices = []
    for extent, start, size in zip(shape, map(int, starts), sizes, strict=True):
        if start < 0:
            start += extent
        start = min(max(start, 0), extent - size)
        slices.append(slice(start, start + size))
    return tuple(slices)


def _dilate(x: Array, dilation: Shape) -> Array:
    shape = [(n - 1) * gap + 1 for n, gap in zip(x.shape, dilation, strict=True)]
    dilated = np.zeros(shape, x.dtype)
    dilated[tuple(slice(None, None, gap) for gap in dilation)] = x
    return dilated


def _windows(x: Array, window: Shape, strides: Shape, padding: Pairs, fill: Array) -> Array:
    """Returns `[batch, *positions, channels, *window]`."""
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, tuple(range(1, x.ndim - 1)))
    return windows[tuple(slice(None, None, stride) for stride in (1, *strides))]


def _slice(tree: Tree, axes: Tree, i: int) -> Tree:
    return map_with_axes(tree, axes, lambda x, axis: x if axis is None else np.take(x, i, axis))


def _move_first_axis(x: Array, axis: int | None) -> Array:
    return x[0] if axis is None else np.moveaxis(x, 0, axis)
