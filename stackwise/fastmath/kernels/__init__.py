"""The computations that dominate training. Each has a plain definition, and may have faster forms.

`registry` explains both. Importing a file here is what registers its kernels and forms.
"""

from stackwise.fastmath.kernels import cudnn, native
from stackwise.fastmath.kernels.activations import gelu, softmax
from stackwise.fastmath.kernels.convolution import convolve
from stackwise.fastmath.kernels.dot_product import attention, attention_weights
from stackwise.fastmath.kernels.losses import cross_entropy, pick
from stackwise.fastmath.kernels.noise import dropout
from stackwise.fastmath.kernels.normalization import layer_norm
from stackwise.fastmath.kernels.pooling import max_pool
from stackwise.fastmath.kernels.products import dense, matmul
from stackwise.fastmath.kernels.recurrence import lstm, lstm_step
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.kernels.updates import AdamRates, adam, sum_of_squares
from stackwise.fastmath.settings import under

__all__ = [
    "AdamRates",
    "adam",
    "attention",
    "attention_weights",
    "convolve",
    "cross_entropy",
    "cudnn",
    "dense",
    "dropout",
    "faster_form",
    "gelu",
    "kernel",
    "layer_norm",
    "lstm",
    "lstm_step",
    "matmul",
    "max_pool",
    "native",
    "pick",
    "softmax",
    "sum_of_squares",
    "under",
]
