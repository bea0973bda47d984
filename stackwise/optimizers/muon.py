"""Muon: orthogonalised momentum for a model's hidden matrices, and AdamW for its other weights."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy

from stackwise import fastmath
from stackwise.base.paths import Selector
from stackwise.config import configurable
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Tree
from stackwise.optimizers.adam import AdamW
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import (
    PER_ARRAY,
    Optimizer,
    OptimizerTraits,
    Params,
    clip_grads,
    flat_arrays,
    l2_norm,
)
from stackwise.validation import require_positive

__all__ = ["Muon"]

# Each iteration maps a singular value `s` to `a * s + b * s**3 + c * s**5`. Keller Jordan chose
# these to raise small values fast; they end up near 1, but do not converge to it.
_A, _B, _C = 3.4445, -4.7750, 2.0315


@configurable("trax.optimizers")
class Muon(Optimizer):
    """Steps hidden matrices by their orthogonalised momentum, and all other weights by `AdamW`.

    For a matrix `w` of `[n_in, n_out]`, with `t` counting its updates from 1:

        m = momentum * m + (1 - momentum) * g
        u = momentum * m / (1 - momentum**(t + 1)) + (1 - momentum) * g / (1 - momentum**t)
        w -= learning_rate * (sqrt(max(1, n_out / n_in)) * orthogonalised(u) + weight_decay * w)

    `orthogonalised` keeps the singular vectors, and brings the singular values near 1. The slots
    are `(m, t)`.

    Hidden matrices are those that a layer lists in its `matrix_axes`, as `Dense`, `Conv`, recurrent
    cells and attention do, unless it is a head: the last layer with weights before an output.
    Embeddings, heads, norms, biases and depthwise convolutions are thus left to AdamW.

    Args:
        learning_rate: The rate for hidden matrices, unless a schedule sets it.
        weight_decay: Their decay.
        momentum: The share of `m` that each step keeps.
        n_iterations: The number of Newton-Schulz iterations that orthogonalise.
        adam_rate_factor: AdamW's rate is `learning_rate` times this, so one schedule drives both.
        adam_weight_decay: AdamW's `weight_decay`.
        b1: That of AdamW.
        b2: That of AdamW.
        eps: That of AdamW.
        adam_for: Picks layers or arrays that get AdamW in any case; see `layers.find_layers`.
        muon_for: Picks others, whose arrays of two or more axes then count as hidden matrices.
            Where a layer gives no `matrix_axes`, the last axis is the output.
        clip_grad_norm: If given, all gradients together are scaled down to at most this norm.
    """

    traits = OptimizerTraits(is_per_array=True)

    def __init__(
        self,
        learning_rate: float = 0.02,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        n_iterations: int = 5,
        adam_rate_factor: float = 0.15,
        adam_weight_decay: float = 0.0,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        adam_for: Selector | None = None,
        muon_for: Selector | None = None,
        clip_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            clip_grad_norm,
            weight_decay=weight_decay,
            momentum=momentum,
            adam_rate_factor=adam_rate_factor,
            adam_weight_decay=adam_weight_decay,
            b1=b1,
            b2=b2,
            eps=eps,
        )
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and less than 1; got {momentum}.")
        require_positive(n_iterations=n_iterations)
        self._n_iterations, self._adam_for, self._muon_for = n_iterations, adam_for, muon_for
        # Set by `bound_to`, for each array: its `matrix_axes`, or None if it gets AdamW.
        self._axes: list[str | None] | None = None

    def bound_to(self, arrays: WeightArrays) -> Self:
        def are_picked(selector: Selector | None) -> list[bool]:
            if selector is None:
                return [False] * len(arrays)
            return [owner is not None for owner in arrays.first_to_pick([selector])]

        each = zip(
            arrays.matrices(), *map(are_picked, (self._adam_for, self._muon_for)), strict=True
        )
        bound = copy.copy(self)
        bound._axes = [
            matrix.axes if matrix and (matrix.is_hidden or for_muon) and not for_adam else None
            for matrix, for_adam, for_muon in each
        ]
        return bound

    def rules_for(self, weights: Sequence[Array]) -> list[str]:
        return ["Muon" if axes else "Muon(AdamW)" for axes in self._axes_of(weights)]

    def tree_init(self, weight_tree: Tree) -> tuple[Tree, Params]:
        weights = fastmath.tree_leaves(weight_tree)
        slots: list[Tree] = [None] * len(weights)
        for rule, indices in self._groups(weights):
            for i, made in zip(indices, rule.tree_init(_at(indices, weights))[0], strict=True):
                slots[i] = made
        self._keep(tuple(slots))
        return tuple(slots), self.opt_params

    def update_arrays(
        self,
        step: Array,
        grad_tree: Tree,
        weight_tree: Tree,
        slots: Sequence[Tree],
        opt_params: Params,
        are_stacked: Sequence[bool] | None = None,
    ) -> tuple[Tree, Tree, dict[str, Array]]:
        grads, weights = flat_arrays(grad_tree, weight_tree, slots)
        gradients_l2, group_l2s = l2_norm(grads), []
        if self._clip_grad_norm is not None:
            grads = clip_grads(grads, self._clip_grad_norm)
        adam_params = opt_params | {
            "learning_rate": opt_params["learning_rate"] * opt_params["adam_rate_factor"],
            "weight_decay": opt_params["adam_weight_decay"],
        }
        new_weights, new_slots = list(weights), list(slots)
        for rule, indices in self._groups(weights):
            group_weights, group_slots, group_norms = rule.update_arrays(
                step,
                _at(indices, grads),
                _at(indices, weights),
                _at(indices, slots),
                adam_params if isinstance(rule, AdamW) else opt_params,
                are_stacked and _at(indices, are_stacked),
            )
            group_l2s.append(group_norms["weights_l2"])
            for i, w, s in zip(indices, group_weights, group_slots, strict=True):
                new_weights[i], new_slots[i] = w, s
        norms = {"gradients_l2": gradients_l2, "weights_l2": l2_norm(group_l2s)}
        return fastmath.tree_unflatten(new_weights, weight_tree, [None])[0], tuple(new_slots), norms

    def _axes_of(self, weights: Sequence[Array]) -> list[str | None]:
        if self._axes is None or len(self._axes) != len(weights):
            raise ValueError(
                "Muon needs the layers that hold these weights. Use it in a `Loop` or a `Trainer`, "
                "or take `optimizer.bound_to(optimizers.WeightArrays(model))`."
            )
        return self._axes

    def _groups(self, weights: Sequence[Array]) -> list[tuple[Optimizer, list[int]]]:
        """Returns each rule that is in use, with the indices of its arrays."""
        indices: dict[str | None, list[int]] = {}
        for i, axes in enumerate(self._axes_of(weights)):
            indices.setdefault(axes, []).append(i)
        return [
            (_OrthogonalMomentum(axes, self._n_iterations) if axes else _AdamW(), each)
            for axes, each in indices.items()
        ]


class _AdamW(AdamW):
    """AdamW without the gin bindings of `AdamW`, which are meant for other optimizers."""

    def __init__(self) -> None:
        Optimizer.__init__(self)


class _OrthogonalMomentum(Optimizer):
    """Muon's rule for arrays with the given `matrix_axes`."""

    traits = PER_ARRAY

    def __init__(self, axes: str, n_iterations: int) -> None:
        super().__init__()
        self._axes, self._n_iterations = axes, n_iterations

    def init(self, weights: Array) -> Tree:
        return np.zeros_like(weights), np.zeros((), np.int32)

    def update(
        self, step: Array, grads: Array, weights: Array, slots: Tree, opt_params: Params
    ) -> tuple[Array, Tree]:
        (m, count), b = slots, opt_params["momentum"]
        t = (count + 1).astype(np.float32)
        m = b * m + (1 - b) * grads
        u = b * m / (1 - b ** (t + 1)) + (1 - b) * grads / (1 - b**t)
        change = self._direction(u) + opt_params["weight_decay"] * weights
        return weights - opt_params["learning_rate"] * change, (m, count + 1)

    def _direction(self, u: Array) -> Array:
        """Views `u` as matrices `[..., n_in, n_out]`, and orthogonalises and scales each."""
        members, inputs, outputs = (
            [i for i, letter in enumerate(self._axes) if letter == kind] for kind in "mio"
        )
        n_in, n_out = (math.prod(u.shape[i] for i in axes) for axes in (inputs, outputs))
        # The shorter side goes first, which makes `x @ x.T` small.
        order = members + (inputs + outputs if n_in <= n_out else outputs + inputs)
        u = np.transpose(u, order)
        x = np.reshape(u, (*u.shape[: len(members)], *sorted((n_in, n_out))))
        x = _orthogonalised(x, self._n_iterations) * math.sqrt(max(1, n_out / n_in))
        return np.transpose(np.reshape(x, u.shape), numpy.argsort(order).tolist())


def _orthogonalised(x: Array, n_iterations: int) -> Array:
    """Brings the singular values of each matrix in `[..., rows, columns]` near 1."""
    if len(x.shape) > 2:
        return fastmath.vmap(lambda member: _orthogonalised(member, n_iterations))(x)

    def iteration(_: Array, x: Array) -> Array:
        gram = kernels.dense(x, x, is_transposed=True)
        return _A * x + kernels.dense(_B * gram + _C * kernels.dense(gram, gram), x)

    return fastmath.fori_loop(0, n_iterations, iteration, x / (l2_norm(x) + 1e-8))


def _at(indices: Sequence[int], entries: Sequence[Tree]) -> list[Tree]:
    return [entries[i] for i in indices]
