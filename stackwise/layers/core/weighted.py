"""The basic layers that have weights."""

from collections.abc import Sequence
from typing import Literal

import ml_dtypes

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels, random
from stackwise.fastmath import numpy as np
from stackwise.fastmath.trees import is_empty
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.initializers import (
    DEFAULT_BIAS,
    DEFAULT_KERNEL,
    Initializer,
    ScaledInitializer,
    draw,
)
from stackwise.validation import require_size

_DEFAULT_TABLE = ScaledInitializer(-1, -2, 1.0, "fan_out", "uniform")


@configurable("trax.layers")
class Dense(Layer):
    """Computes `x @ w + b`, from `[..., d]` to `[..., n_units]`.

    The weights are `(w, b)`, or just `w` without a bias.

    >>> layer = Dense(4)
    >>> (w, b), state = layer.init(shapes.ShapeDtype((2, 3)))
    >>> w.shape, b.shape, layer(np.ones((2, 3))).shape
    ((3, 4), (4,), (2, 4))
    """

    traits = STOCK.replace(is_positionwise=True)
    weight_names: Sequence[str] = ("kernel", "bias")

    def __init__(
        self,
        n_units: int,
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        bias_initializer: Initializer = DEFAULT_BIAS,
        use_bias: bool = True,
        use_bfloat16: bool = False,
    ) -> None:
        super().__init__(name=f"Dense_{n_units}")
        self._n_units = require_size("n_units", n_units, may_wait=True)
        self._kernel_initializer = kernel_initializer
        self._bias_initializer = bias_initializer
        self._use_bias = use_bias
        self._use_bfloat16 = use_bfloat16

    def forward(self, x: Array) -> Array:
        w, b = self.weights if self._use_bias else (self.weights, None)
        n_in, n_out = fastmath.tree_leaves(w)[0].shape
        if x.shape[-1:] != (n_in,):
            raise ValueError(
                f"The weights are for inputs whose last axis is {n_in}, but the input has "
                f"the shape {x.shape}. Initialise the model with inputs like these."
            )
        # One 2-D product is faster than a batched product, above all in the gradient.
        return np.reshape(self._affine(np.reshape(x, (-1, n_in)), w, b), (*x.shape[:-1], n_out))

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        return ("io",)

    def _affine(self, rows: Array, w: Array, b: Array) -> Array:
        return kernels.dense(rows, w, b)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        w_key, b_key = random.split(self.rng)
        shape = (input_signature.shape[-1], require_size("n_units", self._n_units))
        w = draw(self._kernel_initializer, shape, w_key, self._use_bfloat16)
        if self._use_bias:
            self.weights = (w, draw(self._bias_initializer, shape[1:], b_key, self._use_bfloat16))
        else:
            self.weights = w


@configurable("trax.layers")
class Embedding(Layer):
    """Looks up a vector for each integer id, from `[...]` to `[..., d_feature]`.

    The weights are one `[vocab_size, d_feature]` table. Ids out of range are clipped into it;
    training and decoding warn of them. The vectors are float32 even if the table is bfloat16.
    """

    traits = STOCK
    weight_names: Sequence[str] = ("table",)

    def __init__(
        self,
        vocab_size: int,
        d_feature: int,
        use_bfloat16: bool = False,
        kernel_initializer: Initializer = _DEFAULT_TABLE,
    ) -> None:
        super().__init__(name=f"Embedding_{vocab_size}_{d_feature}")
        self._shape = _table_shape(vocab_size, d_feature, may_wait=True)
        self._use_bfloat16 = use_bfloat16
        self._kernel_initializer = kernel_initializer

    def forward(self, ids: Array) -> Array:
        if "float" in str(getattr(ids, "dtype", "")):
            raise ValueError(f"Ids must be integers; got {ids.dtype}. Use `.astype('int32')`.")
        ids = np.asarray(ids)
        if problems.are_counted():
            self._count_unknown(ids)
        return self._vectors(ids)

    def _vectors(self, ids: Array) -> Array:
        vectors = np.take(self.weights, ids, axis=0, mode="clip")
        is_narrow = self._use_bfloat16 or vectors.dtype == ml_dtypes.bfloat16
        return vectors.astype(np.float32) if is_narrow else vectors

    def _scores(self, rows: Array) -> Array:
        """Returns `rows @ table.T`, for `TiedLogits`."""
        return kernels.dense(rows, self.weights, is_transposed=True)

    def _count_unknown(self, ids: Array) -> None:
        n_ids, ids = fastmath.tree_leaves(self.weights)[0].shape[0], ids.astype(np.int32)
        warning = (
            f"{self.name} got ids outside 0 to {n_ids - 1}, and took the nearest. Raise its "
            "vocab_size, or use the tokenizer that the model was made for."
        )
        problems.add({warning: (ids < 0) | (ids >= n_ids)})

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        shape = _table_shape(*self._shape)
        self.weights = draw(self._kernel_initializer, shape, self.rng, self._use_bfloat16)


def _table_shape(vocab_size: int, d_feature: int, *, may_wait: bool = False) -> tuple[int, int]:
    return (
        require_size("vocab_size", vocab_size, may_wait=may_wait),
        require_size("d_feature", d_feature, may_wait=may_wait),
    )


@configurable("trax.layers")
class Weights(Layer):
    """Takes no input, and puts its weights, one trainable array, on the stack."""

    traits = STOCK

    def __init__(
        self, initializer: Initializer, shape: Sequence[int] = (), use_bfloat16: bool = False
    ) -> None:
        super().__init__(n_in=0, name=f"Weights_{shape}")
        self._initializer, self._shape, self._use_bfloat16 = initializer, shape, use_bfloat16

    def forward(self, inputs: Tree) -> Array:
        if is_empty(self.weights):
            raise ValueError("There are no weights to return.")
        return self.weights

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = draw(self._initializer, self._shape, self.rng, self._use_bfloat16)


@configurable("trax.layers")
class LocallyConnected1d(Layer):
    """A convolution of `[batch, length, d]` to `filters` channels, with weights per position.
    The weights are `w` of `[length, kernel_size, d, filters]`, indexed by the *input* position,
    and a bias per output position. With `c[t, j] = x[t] @ w[t, j]` and `k = kernel_size`:

    - 'VALID': `y[t] = sum_j c[t + k - 1 - j, j]`, for `length - k + 1` positions.
    - 'SAME': `y[t] = sum_j c[t + j - k // 2, j]`, with zeros beyond the ends. `k` is odd.
    - 'WRAP': like 'SAME', but positions wrap around.
    """

    traits = STOCK
    weight_names = ("kernel", "bias")

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        kernel_initializer: Initializer = DEFAULT_KERNEL,
        bias_initializer: Initializer = DEFAULT_BIAS,
        use_bias: bool = True,
        padding: Literal["VALID", "SAME", "WRAP"] = "VALID",
    ) -> None:
        super().__init__(name=f"LocallyConnected1d_{filters}_{kernel_size}")
        if padding not in ("VALID", "SAME", "WRAP"):
            raise ArgumentError(f"padding must be 'VALID', 'SAME' or 'WRAP'; got {padding!r}.")
        if padding != "VALID" and kernel_size % 2 == 0:
            raise ArgumentError(
                f"kernel_size must be odd for {padding} padding; got {kernel_size}."
            )
        self._filters = require_size("filters", filters)
        self._kernel_size = require_size("kernel_size", kernel_size)
        self._kernel_initializer = kernel_initializer
        self._bias_initializer = bias_initializer
        self._use_bias = use_bias
        self._padding = padding

    def forward(self, x: Array) -> Array:
        w, b = self.weights if self._use_bias else (self.weights, 0.0)
        terms = np.einsum("...td,tjdf->j...tf", x, w)
        k = self._kernel_size
        if self._padding == "VALID":
            terms = np.flip(terms, 0)
        else:
            widths = [(0, 0)] * (len(terms.shape) - 2) + [(k // 2, k // 2), (0, 0)]
            terms = np.pad(terms, widths, mode="wrap" if self._padding == "WRAP" else "constant")
        length = terms.shape[-2] - k + 1
        return sum(terms[j, ..., j : j + length, :] for j in range(k)) + b

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        length, depth = input_signature.shape[-2:]
        b_key, *w_keys = random.split(self.rng, 1 + length)
        shape = (self._kernel_size, depth, self._filters)
        w = np.stack([draw(self._kernel_initializer, shape, key) for key in w_keys])
        n_outputs = length - self._kernel_size + 1 if self._padding == "VALID" else length
        b = draw(self._bias_initializer, (n_outputs, self._filters), b_key)
        self.weights = (w, b) if self._use_bias else w
