"""Stand-ins for `Dense` with fewer weights (Jaszczur et al., 2021, "Sparse is Enough").

Most cut the last axis into modules, which are consecutive slices of equal size.
"""

import math
from functools import partial

from stackwise import shapes
from stackwise.base import Fn, Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators import Add, Cond, Serial
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.settings import in_compute_dtype
from stackwise.fastmath.types import Array
from stackwise.layers.assert_shape import AssertFunction
from stackwise.layers.convolution import Conv
from stackwise.layers.core import Dense, LocallyConnected1d, RandomUniform, Weights
from stackwise.layers.initializers import (
    DEFAULT_BIAS,
    DEFAULT_KERNEL,
    Initializer,
    RandomNormalInitializer,
)
from stackwise.validation import require_size

_DEFAULT_GATES = RandomNormalInitializer(0.5)


def module_size(n_features: int, n_modules: int) -> int:
    """Returns `n_features / n_modules`, or raises a `ValueError` if that is not whole."""
    if n_features % require_size("The number of modules", n_modules):
        raise ArgumentError(
            f"{n_features} features do not divide into {n_modules} equal modules. Choose a "
            "sparsity that divides them."
        )
    return n_features // n_modules


def in_modules(x: Array, n_modules: int) -> Array:
    """Maps `[..., n_modules * m]` to `[..., n_modules, m]`."""
    return np.reshape(x, (*x.shape[:-1], n_modules, module_size(x.shape[-1], n_modules)))


def modules_joined(x: Array) -> Array:
    """Undoes `in_modules`."""
    return np.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


@configurable("trax.layers")
def SplitLastAxis(num_splits: int) -> Layer:
    """Maps `[..., n]` to `[..., num_splits, n / num_splits]`."""
    split = partial(in_modules, n_modules=num_splits)
    return AssertFunction("...a->...bc", Fn(f"SplitLastAxis_{num_splits}", split, traits=STOCK))


@configurable("trax.layers")
def MergeLastTwoAxes() -> Layer:
    """Maps `[..., a, b]` to `[..., a * b]`."""
    return AssertFunction("...ab->...c", Fn("MergeLastTwoAxes", modules_joined, traits=STOCK))


@configurable("trax.layers")
def FactoredDense(
    n_modules: int, d_in: int, d_out: int, use_bias: bool = True, use_bfloat16: bool = False
) -> Layer:
    """Maps `[..., d_in]` to `[..., d_out]`, with one matrix for all modules of the output.

    Module `s` is `(x * gates[s]) @ w`, plus its part of the bias. The weights are `gates` of
    `[n_modules, d_in]`, `w` of `[d_in, d_out / n_modules]`, and the bias.
    """
    layers: Layers = [
        _factors(n_modules, d_in, d_out, use_bfloat16),
        Fn("FactoredProduct", _factored_product, traits=STOCK),
        MergeLastTwoAxes(),
        _bias(d_out, use_bfloat16) if use_bias else [],
    ]
    return _projection("FactoredDense", Serial(layers))


@configurable("trax.layers")
def MultiplicativeModularSparseDense(sparsity: int, d_feature: int) -> Layer:
    """A `FactoredDense` that keeps the depth, with a square matrix of its own for each module.

    Module `s` of the output is `(x * gates[s]) @ w @ matrices[s]`, plus its part of the bias.
    """
    size = module_size(d_feature, sparsity)
    layers: Layers = [
        _factors(sparsity, d_feature, d_feature),
        Weights(partial(DEFAULT_KERNEL, nonreceptive_dims=[0]), (sparsity, size, size)),
        Fn("ModularProduct", _modular_product, traits=STOCK),
        MergeLastTwoAxes(),
        _bias(d_feature),
    ]
    return _projection("MultiplicativeModularSparseDense", Serial(layers))


def _factors(n_modules: int, d_in: int, d_out: int, use_bfloat16: bool = False) -> list[Layer]:
    return [
        Weights(_DEFAULT_GATES, (n_modules, d_in), use_bfloat16),
        Weights(DEFAULT_KERNEL, (d_in, module_size(d_out, n_modules)), use_bfloat16),
    ]


def _bias(size: int, use_bfloat16: bool = False) -> list[Layer]:
    return [Weights(DEFAULT_BIAS, (size,), use_bfloat16), Add()]


def _factored_product(w: Array, gates: Array, x: Array) -> Array:
    """Returns `[..., n_modules, size]`. The gates scale `x` or `w`, whichever is smaller."""
    (n_modules, d_in), size = gates.shape, w.shape[1]
    rows, gates = _as_rows(x, d_in), gates.astype(np.float32)
    n_rows = math.prod(x.shape[:-1])
    if isinstance(n_rows, int) and n_rows < size:  # In an export, it may be a symbol.
        y = kernels.dense(np.reshape(rows[:, None, :] * gates, (-1, d_in)), w)
    else:
        y = kernels.dense(rows, modules_joined(np.transpose(gates)[:, :, None] * w[:, None, :]))
    return np.reshape(y, (*x.shape[:-1], n_modules, size))


def _modular_product(matrices: Array, w: Array, gates: Array, x: Array) -> Array:
    modules = _factored_product(w, gates, x)
    return in_compute_dtype(partial(np.einsum, "...sj,sjo->...so"), modules, matrices)


def _as_rows(x: Array, d_in: int) -> Array:
    if x.shape[-1] != d_in:
        raise ValueError(
            f"The layer was made for inputs whose last axis is {d_in}, but the input has the "
            f"shape {x.shape}. Give it that depth when you make it."
        )
    return np.reshape(x, (-1, d_in))


def _projection(title: str, layer: Layer) -> Layer:
    """Adds the shape check to a layer that maps each vector by itself."""
    return declare(AssertFunction("...a->...b", layer), title=title, is_positionwise=True)


@configurable("trax.layers")
def LowRankDense(n_units: int, d_lowrank: int) -> Layer:
    """Two `Dense` layers, from `[..., d]` through `d_lowrank` features to `[..., n_units]`."""
    narrow = Dense(require_size("d_lowrank", d_lowrank))
    return _projection("LowRankDense", Serial(narrow, Dense(n_units)))


@configurable("trax.layers")
def EinsumDense(d_input: int, d_output: int, use_bias: bool) -> Layer:
    """Computes `x @ w.T + b`, for `w` of `[d_output, d_input]`."""
    layers: Layers = [
        Weights(DEFAULT_KERNEL, (d_output, d_input)),
        Fn("EinsumDense", _times_transposed, traits=STOCK),
        _bias(d_output) if use_bias else [],
    ]
    return _projection("EinsumDense", Serial(layers))


def _times_transposed(w: Array, x: Array) -> Array:
    y = kernels.dense(_as_rows(x, w.shape[1]), w, is_transposed=True)
    return np.reshape(y, (*x.shape[:-1], w.shape[0]))


@configurable("trax.layers")
def LocallyConnectedDense(
    n_modules: int,
    n_units: int,
    kernel_size: int = 1,
    kernel_initializer: Initializer = DEFAULT_KERNEL,
    bias_initializer: Initializer = DEFAULT_BIAS,
    use_bias: bool = True,
) -> Layer:
    """Maps `[..., d]` to `[..., n_modules * n_units]`, by a `LocallyConnected1d` over the modules.

    Each module of the output reads the `kernel_size` nearest of the input, wrapping around. With
    one module this is a `Dense`.
    """
    options = kernel_initializer, bias_initializer, use_bias
    if n_modules == 1:
        return _projection("LocallyConnectedDense", Dense(n_units, *options))
    local = LocallyConnected1d(n_units, kernel_size, *options, padding="WRAP")
    layer = Serial(SplitLastAxis(n_modules), local, MergeLastTwoAxes())
    return _projection("LocallyConnectedDense", layer)


@configurable("trax.layers")
def LocallyConvDense(
    n_modules: int, n_units: int, mode: Mode, kernel_size: int = 1, length_kernel_size: int = 1
) -> Layer:
    """Maps `[batch, length, d]` to `[batch, length, n_modules * n_units]`, by a 2-D `Conv`.

    Each module of the output reads the `kernel_size` nearest of the input, at its own position and
    the `length_kernel_size - 1` before. All modules have the same weights. In predict mode each
    call continues the sequence. With one module this is a `Dense`, which reads only one position.
    """
    if n_modules == 1:
        return _projection("LocallyConvDense", Dense(n_units))
    if require_size("kernel_size", kernel_size) % 2 == 0:
        raise ArgumentError(f"kernel_size must be odd, so that it has a middle; got {kernel_size}.")
    layer = Serial(
        SplitLastAxis(n_modules),
        Fn("PadModules", partial(_with_zero_modules, n=kernel_size // 2), traits=STOCK),
        _PrependPast(require_size("length_kernel_size", length_kernel_size) - 1, mode),
        Conv(n_units, (length_kernel_size, kernel_size)),
        MergeLastTwoAxes(),
    )
    return declare(AssertFunction("bld->ble", layer), title="LocallyConvDense")


def _with_zero_modules(x: Array, n: int) -> Array:
    return np.pad(x, [(0, 0), (0, 0), (n, n), (0, 0)])


class _PrependPast(Layer):
    """Puts `n_past` positions before `[batch, length, ...]`: zeros, or the last call's latest.

    Only predict mode remembers. Its state is `(those positions, {stage: ()})`, where the stage is
    'init' until there are any, and then 'forward'.
    """

    traits = STOCK.replace(state="cache")

    def __init__(self, n_past: int, mode: Mode) -> None:
        super().__init__(name="PrependPast")
        self._n_past, self.mode = n_past, checked_mode(mode)

    def forward(self, x: Array) -> Array:
        if self._n_past == 0:
            return x
        is_continued = self.mode == "predict" and self.state and "forward" in self.state[1]
        past = self.state[0] if is_continued else self._zeros(x.shape)
        require_same_batch(past, x)
        extended = np.concatenate([past.astype(x.dtype), x], axis=1)
        if self.mode == "predict":
            self.state = (extended[:, x.shape[1] :].astype(np.float32), {"forward": ()})
        return extended

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self.mode == "predict":
            self.state = (self._zeros(input_signature.shape), {"init": ()})

    def _zeros(self, shape: tuple[int, ...]) -> Array:
        return np.zeros((shape[0], self._n_past, *shape[2:]), np.float32)


def require_same_batch(cache: Array, x: Array) -> None:
    """Raises a `ValueError` unless `x` has as many rows as the cache that it continues."""
    if cache.shape[0] != x.shape[0]:
        raise ValueError(
            "The batch size changed within a sequence. Call `init` to start a new one."
        )


@configurable("trax.layers")
def RandomLayer(layer_a: Layer, layer_b: Layer, prob_a: float) -> Layer:
    """Runs `layer_a` with probability `prob_a`, else `layer_b`: one draw a call, in every mode."""
    is_below = Fn("IsBelow", partial(_is_below, limit=prob_a), traits=STOCK)
    return Cond(Serial(RandomUniform(), is_below), layer_a, layer_b)


def _is_below(draw: Array, limit: float) -> Array:
    return draw < limit


class _IsBelowInTraining(Layer):
    """Tells whether a uniform draw is below `limit`, which outside training is 1."""

    traits = STOCK.replace(state="fixed")

    def __init__(self, limit: float, mode: Mode) -> None:
        super().__init__(name="IsBelowInTraining")
        self._limit, self.mode = limit, checked_mode(mode)

    def forward(self, draw: Array) -> Array:
        return draw < (self._limit if self.mode == "train" else 1.0)


@configurable("trax.layers")
def SparseDenseWithOptions(
    n_units: int,
    d_input: int | None = None,
    sparsity_type: str | None = None,
    sparsity: int = 0,
    d_lowrank: int | None = None,
    prob_sparse: float | None = None,
    mode: Mode | None = None,
    use_bias: bool = True,
    use_bfloat16: bool = False,
) -> Layer:
    """Maps `[..., d_input]` to `[..., n_units]`, by a `Dense` or by one of its stand-ins.

    Args:
        n_units: The depth of the output.
        d_input: The depth of the input, which 'mult' and 'einsum' need.
        sparsity_type: 'mult' for `FactoredDense`, 'lowrank' for `LowRankDense`, 'einsum' for
            `EinsumDense`, 'local' or 'local3' for `LocallyConnectedDense` with a kernel size of 1
            or 3, and None or 'None' for `Dense`.
        sparsity: The number of modules. With 0, every type gives a `Dense`.
        d_lowrank: The rank, for 'lowrank'.
        prob_sparse: If given, only this share of the training calls use the sparse layer, and the
            others use a `Dense` with weights of its own.
        mode: 'train', 'eval' or 'predict'; None means 'train'.
        use_bias: Whether there is a bias. Only `Dense`, 'mult' and 'einsum' can do without.
        use_bfloat16: Whether the weights are bfloat16, for `Dense` and 'mult'.
    """
    dense = partial(Dense, n_units, use_bias=use_bias, use_bfloat16=use_bfloat16)
    layer: Layer
    if sparsity_type in (None, "None") or sparsity == 0:
        layer = dense()
    else:
        layer = _stand_in(
            sparsity_type, n_units, d_input, sparsity, d_lowrank, use_bias, use_bfloat16
        )
    layer = declare(AssertFunction("...a->...b", layer), is_positionwise=True)
    if prob_sparse is None:
        return layer
    is_sparse = Serial(RandomUniform(), _IsBelowInTraining(prob_sparse, mode or "train"))
    return AssertFunction("...a->...b", Cond(is_sparse, layer, dense()))


def _stand_in(
    kind: str | None,
    n_units: int,
    d_input: int | None,
    sparsity: int,
    d_lowrank: int | None,
    use_bias: bool,
    use_bfloat16: bool,
) -> Layer:
    def needed(name: str, size: int | None) -> int:
        if not size:
            raise ArgumentError(f"The sparsity type {kind!r} needs {name}; got {size!r}.")
        return size

    if kind == "mult":
        return FactoredDense(sparsity, needed("d_input", d_input), n_units, use_bias, use_bfloat16)
    if kind not in ("lowrank", "einsum", "local", "local3"):
        raise ArgumentError(
            "The sparsity type must be 'mult', 'lowrank', 'einsum', 'local', 'local3' or None; "
            f"got {kind!r}."
        )
    if use_bfloat16:
        raise ArgumentError(f"The sparsity type {kind!r} has no bfloat16 weights. Use 'mult'.")
    if kind == "einsum":
        return EinsumDense(needed("d_input", d_input), n_units, use_bias)
    if not use_bias:
        raise ArgumentError(
            f"The sparsity type {kind!r} always has a bias. Use 'mult' or 'einsum'."
        )
    if kind == "lowrank":
        return LowRankDense(n_units, needed("d_lowrank", d_lowrank))
    kernel_size = 3 if kind == "local3" else 1
    return LocallyConnectedDense(sparsity, module_size(n_units, sparsity), kernel_size)
