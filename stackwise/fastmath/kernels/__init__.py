"""The computations that dominate training. Each has a plain definition, and may have faster forms.

`registry` explains both. Importing a file here is what registers its kernels and forms.
"""

from stackwise.fastmath.kernels.activations import softmax
from stackwise.fastmath.kernels.attention import attention_weights, causal_attention, causal_mask
from stackwise.fastmath.kernels.losses import cross_entropy, pick
from stackwise.fastmath.kernels.noise import dropout
from stackwise.fastmath.kernels.normalization import layer_norm
from stackwise.fastmath.kernels.pooling import max_pool
from stackwise.fastmath.kernels.products import matmul
from stackwise.fastmath.kernels.registry import faster_form, kernel
from stackwise.fastmath.settings import under

__all__ = [
    "attention_weights",
    "causal_attention",
    "causal_mask",
    "cross_entropy",
    "dropout",
    "faster_form",
    "kernel",
    "layer_norm",
    "matmul",
    "max_pool",
    "pick",
    "softmax",
    "under",
]
