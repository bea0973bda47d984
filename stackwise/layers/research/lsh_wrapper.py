"""Projections, dense or sparse, around LSH attention that has none of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.base.traits import STOCK, declare
from stackwise.combinators.serial import Layers
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.attention.efficient.gradients import outputs_and_gradients, run_apart
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.research.pure_lsh import PureLSHSelfAttention


@configurable("trax.layers", denylist=["mode"])
class PureLSHSelfAttentionWrapper(tl.Serial):
    """Self-attention from `x` or `(x, mask)` to `[batch, length, d_qk * n_heads]`.

    It projects `x` to `qk` and `v`, splits those into heads, runs `pure_lsh_implementation` on
    them, and merges the heads.

    Args:
        pure_lsh_implementation: Makes the core; by default `PureLSHSelfAttention`. It gets the
            arguments before this one, `mode`, and any further ones.
        bias: Whether each `Dense` has a bias.
        mode: 'train', 'eval' or 'predict'.
        num_weights: With 3, `qk` is the mean of two projections; with 2, it is one.
        sparsity: The number of modules of the sparse projections.
        weights_format: With 'model', each projection is a `Dense`, and one more follows the heads.
            With 'sparse', each is a `LocallyConvDense` of one shared `FactoredDense`.
        rotary_position_emb: Whether 'model' gives `qk` rotary positions, before it is split.
    """

    traits = STOCK

    def __init__(
        self,
        n_heads: int = 1,
        d_qk: int = 64,
        d_v: int = 64,
        causal: bool = False,
        masked: bool = False,
        output_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        pure_lsh_implementation: Callable[..., tl.Layer] | None = None,
        bias: bool = True,
        mode: Mode = "train",
        num_weights: int = 3,
        sparsity: int = 16,
        weights_format: Literal["model", "sparse"] = "model",
        rotary_position_emb: bool = False,
        **pure_lsh_implementation_kwargs: Any,
    ) -> None:
        if weights_format not in ("model", "sparse"):
            raise ArgumentError(
                f"weights_format must be 'model' or 'sparse'; got {weights_format!r}."
            )
        if num_weights not in (2, 3):
            raise ArgumentError(f"num_weights must be 2 or 3; got {num_weights!r}.")
        core = (pure_lsh_implementation or PureLSHSelfAttention)(
            n_heads=n_heads,
            d_qk=d_qk,
            d_v=d_v,
            causal=causal,
            masked=masked,
            mode=mode,
            output_dropout=output_dropout,
            attention_dropout=attention_dropout,
            **pure_lsh_implementation_kwargs,
        )
        depth, split = d_qk * n_heads, partial(tl.SplitIntoHeads, n_heads)
        # Without `causal`, even predict mode gets whole sequences, which start at position 0.
        part_mode: Mode = "eval" if mode == "predict" and not causal else mode
        if weights_format == "sparse":
            project = _sparse_projections(depth, split, num_weights, sparsity, part_mode)
            last = None
        else:
            dense = partial(tl.Dense, depth, use_bias=bias)
            rotary = partial(tl.RotaryPositions, mode=part_mode) if rotary_position_emb else None
            project, last = _dense_projections(dense, split, num_weights, rotary), dense()
        declare(project, sees_whole_sequences=not causal)
        super().__init__(project, core, tl.MergeHeads(n_heads), last, name=None)

    @built_in
    def forward_and_or_backward(
        self,
        inputs: Tree,
        weights: Tree,
        state: Tree,
        rng: Key | None,
        output_grad: Array = None,
        compute_output: bool = True,
        update_state: bool = True,
    ) -> tuple[Array, Tree, Tree, Tree]:
        """Is that of `EfficientAttentionBase`."""
        apply = partial(
            run_apart, self, self.forward, state=state, rng=rng, update_state=update_state
        )
        return outputs_and_gradients(
            apply, inputs, weights, output_grad, compute_output, update_state
        )

    @property
    def repeats_itself(self) -> bool:
        """Whether a reverse pass is to call `forward_and_or_backward`, in place of the layer."""
        return bool(overridden(self, "forward_and_or_backward"))


def _dense_projections(
    dense: Callable[[], tl.Layer],
    split: Callable[[], tl.Layer],
    num_weights: int,
    rotary: Callable[[], tl.Layer] | None,
) -> tl.Layer:
    if num_weights == 2:
        return tl.Branch([dense(), rotary() if rotary else None, split()], [dense(), split()])
    return tl.Serial(
        tl.Branch(dense(), dense(), dense()),
        tl.Parallel(rotary(), rotary(), []) if rotary else None,
        _Mean(),
        tl.Parallel(split(), split()),
    )


def _sparse_projections(
    depth: int, split: Callable[[], tl.Layer], num_weights: int, sparsity: int, mode: Mode
) -> tl.Layer:
    if sparsity < 1 or depth % sparsity:
        raise ArgumentError(f"sparsity ({sparsity}) must divide d_qk * n_heads ({depth}).")

    def heads(kernel_size: int) -> Layers:
        units = depth // sparsity
        return [
            tl.LocallyConvDense(sparsity, units, mode, kernel_size, length_kernel_size=3),
            split(),
        ]

    # Each `Select([0])` does nothing, but has a place in Trax's nesting of the weights.
    shared = [
        tl.Select([0]),
        tl.FactoredDense(sparsity, depth, depth),
        tl.Select([0] * num_weights),
    ]
    values = [tl.Select([0]), heads(1)]
    if num_weights == 2:
        return tl.Serial(shared, heads(3), tl.Parallel([], values))
    return tl.Serial(shared, tl.Parallel(heads(3), heads(3), values), _Mean())


def _Mean() -> tl.Layer:
    return tl.Fn("Mean", _mean, traits=STOCK)


def _mean(a: Array, b: Array) -> Array:
    return (a + b) / 2
