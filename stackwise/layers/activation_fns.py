"""Activation functions. Each docstring gives the formula that the layer really computes.

As in Trax, they come wrapped in a shape check, so their weights are `((), (), ())`.
"""

import math
from functools import partial

from stackwise import fastmath, shapes
from stackwise.base import Fn, Layer
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function
from stackwise.layers.assert_shape import AssertFunction

__all__ = [
    "Elu",
    "Exp",
    "FastGelu",
    "Gelu",
    "Glu",
    "HardSigmoid",
    "HardTanh",
    "LeakyRelu",
    "Log",
    "ParametricRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Swish",
    "Tanh",
    "ThresholdedLinearUnit",
]


def elementwise(name: str, f: Function, **options: float) -> Layer:
    """Returns a layer that applies `f(x, **options)`, checked to keep the shape of `x`."""
    return AssertFunction("...->...", Fn(name, partial(f, **options), traits=STOCK))


@configurable("trax.layers")
def Relu() -> Layer:
    """Computes `max(x, 0)`."""
    return elementwise("Relu", relu)


def relu(x: Array) -> Array:
    """Has the gradient 0 at 0, so that a unit whose gate is shut passes none."""
    return np.where(x <= 0, np.zeros_like(x), x)


@configurable("trax.layers")
def ParametricRelu(a: float = 1.0) -> Layer:
    """Computes `max(a * x, 0)`. Unlike in the usual PReLU, `a` is fixed and scales positives."""
    return elementwise("ParametricRelu", _parametric_relu, a=a)


def _parametric_relu(x: Array, a: float) -> Array:
    return np.maximum(a * x, 0.0)


@configurable("trax.layers")
def LeakyRelu(a: float = 0.01) -> Layer:
    """Computes `x` if `x >= 0`, else `a * x`."""
    return elementwise("LeakyRelu", _leaky_relu, a=a)


def _leaky_relu(x: Array, a: float) -> Array:
    return np.where(x >= 0, x, a * x)


@configurable("trax.layers")
def Elu(a: float = 1.0) -> Layer:
    """Computes `x` if `x > 0`, else `a * (exp(x) - 1)`."""
    return elementwise("Elu", _scaled_elu, alpha=a, scale=1.0)


@configurable("trax.layers")
def Selu(alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805) -> Layer:
    """Computes `lmbda * x` if `x > 0`, else `lmbda * alpha * (exp(x) - 1)`."""
    return elementwise("Selu", _scaled_elu, alpha=alpha, scale=lmbda)


def _scaled_elu(x: Array, alpha: float, scale: float) -> Array:
    # An overflow in the branch that is not taken would still make the gradient NaN.
    return scale * np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0.0, x)))


@configurable("trax.layers")
def Gelu() -> Layer:
    """Computes `x / 2 * (1 + erf(x / sqrt(2)))`."""
    return elementwise("Gelu", _gelu)


def _gelu(x: Array) -> Array:
    return kernels.gelu(x)


@configurable("trax.layers")
def FastGelu() -> Layer:
    """Computes `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`, close to `Gelu`."""
    return elementwise("FastGelu", _fast_gelu)


def _fast_gelu(x: Array) -> Array:
    return 0.5 * x * (1.0 + np.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))


@configurable("trax.layers")
def Sigmoid() -> Layer:
    """Computes `1 / (1 + exp(-x))`."""
    return elementwise("Sigmoid", fastmath.sigmoid)


@configurable("trax.layers")
def Tanh() -> Layer:
    """Computes `tanh(x)`."""
    return elementwise("Tanh", _tanh)


def _tanh(x: Array) -> Array:
    return np.tanh(x)


@configurable("trax.layers")
def HardSigmoid() -> Layer:
    """Computes `clip(1 + x, 0, 1)`, which is steeper than, and left of, the usual hard sigmoid."""
    return elementwise("HardSigmoid", _hard_sigmoid)


def _hard_sigmoid(x: Array) -> Array:
    return np.clip(1.0 + x, 0.0, 1.0)


@configurable("trax.layers")
def HardTanh() -> Layer:
    """Computes `clip(x, -1, 1)`."""
    return elementwise("HardTanh", _hard_tanh)


def _hard_tanh(x: Array) -> Array:
    return np.clip(x, -1.0, 1.0)


@configurable("trax.layers")
def Softplus() -> Layer:
    """Computes `log(1 + exp(x))`."""
    return elementwise("Softplus", _softplus)


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0.0)


@configurable("trax.layers")
def Exp() -> Layer:
    """Computes `exp(x)`."""
    return elementwise("Exp", _exp)


def _exp(x: Array) -> Array:
    return np.exp(x)


@configurable("trax.layers")
def Log() -> Layer:
    """Computes the natural logarithm of `x`."""
    return elementwise("Log", _log)


def _log(x: Array) -> Array:
    return np.log(x)


@configurable("trax.layers")
def Swish() -> Layer:
    """Computes `x * sigmoid(x)`."""
    return elementwise("Swish", _swish)


def _swish(x: Array) -> Array:
    return x * fastmath.sigmoid(x)


@configurable("trax.layers")
def Glu() -> Layer:
    """Computes `a * sigmoid(b)` from the halves `a` and `b` of the last axis."""
    return AssertFunction("...a->...b", Fn("Glu", _glu, traits=STOCK))


def _glu(x: Array) -> Array:
    if x.shape[-1] % 2:
        raise ValueError(f"Glu halves the last axis, so its size must be even; got {x.shape[-1]}.")
    a, b = np.split(x, 2, axis=-1)
    return a * fastmath.sigmoid(b)


@configurable("trax.layers")
class ThresholdedLinearUnit(Layer):
    """Computes `max(x, threshold)`, where the threshold is a scalar weight that starts at 0."""

    traits = STOCK
    weight_names = ("threshold",)

    def forward(self, x: Array) -> Array:
        return np.maximum(x, np.reshape(self.weights, ()))

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.weights = np.zeros((), np.float32)
