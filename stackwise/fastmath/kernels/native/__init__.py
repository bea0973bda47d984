"""Faster forms in C++, for float32 on one CPU.

Each file here registers the forms of one family of kernels. `cpp/` has their code, which
`setup.py` compiles once for each instruction set, and `library.py` loads.
"""

from stackwise.fastmath.kernels.native import (
    attention,
    convolution,
    products,
    recurrence,
    rows,
    updates,
)
from stackwise.fastmath.kernels.native.library import describe

__all__ = ["attention", "convolution", "describe", "products", "recurrence", "rows", "updates"]
