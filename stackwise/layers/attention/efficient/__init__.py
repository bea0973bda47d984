"""Attention that holds its own projections, and can work on a few heads at a time.

The layers share these arguments:

- `n_heads`, `d_qk`, `d_v`: the number of heads, and the depth of each one's queries and values.
- `masked`: whether the last input is a mask `[batch, n_keys]`, false at padding. A query that may
  see no key gets zeros.
- `attention_dropout`, `output_dropout`: the rates of dropout on the attention weights and on the
  features of the result. Each has one mask for all examples and heads.
- `n_parallel_heads`: how many of the `batch * n_heads` heads are computed at once; None for all.
  Fewer take less memory, and give the same result.
- `use_python_loop`, `use_reference_code`: whether a Python loop calls the methods that a subclass
  has for one head, so that they can print their arrays. The result is the same.

The weights are `(w_q, w_k, w_v, w_o)`, with the heads on the first axis. `share_qk` leaves out

A subclass may override the methods that `EfficientAttentionBase` describes, and call `super()` in
them. It finds the constructor's arguments as attributes, such as `_d_qk`.
"""

from stackwise.layers.attention.efficient.base import EfficientAttentionBase
from stackwise.layers.attention.efficient.cross import EncDecAttention
from stackwise.layers.attention.efficient.headwise import HeadwiseAttention

__all__ = ["EfficientAttentionBase", "EncDecAttention", "HeadwiseAttention"]
