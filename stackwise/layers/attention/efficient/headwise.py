"""The base of the library's own attention layers with weights per head."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

from stackwise import shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.stack import as_items
from stackwise.base.traits import Traits
from stackwise.fastmath import random
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.attention.chunks import (
    apply_broadcasted_dropout,
    attend,
    mask_self_attention,
)
from stackwise.layers.attention.efficient.base import EfficientAttentionBase
from stackwise.layers.attention.efficient.gradients import run_apart
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.attention.efficient.rows import as_one_row, in_groups, row_of
from stackwise.layers.attention.projections import Heads
from stackwise.layers.reversible.layer import bound
from stackwise.validation import require_dropout_rate

PER_HEAD_METHODS = ("forward_unbatched", "_incremental_forward_unbatched", "create_state_unbatched")


class _RateInTraining:
    """A layer's attribute that reads as 0 outside train mode."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer | None, owner: type) -> float:
        members = {} if layer is None else vars(layer)
        return members[self._name] if members.get("mode") == "train" else 0.0

    def __set__(self, layer: Layer, rate: float) -> None:
        vars(layer)[self._name] = rate


class HeadwiseAttention(EfficientAttentionBase):
    """Computes all heads together, unless a user's subclass has overridden a method for one head.

    The library's subclasses write `_in_heads`, and those methods with the same results.
    """

    traits = Traits(state="cache")

    _attention_dropout = _RateInTraining()
    _output_dropout = _RateInTraining()

    def __init__(
        self,
        n_in: int,
        heads: Heads,
        masked: bool,
        attention_dropout: float,
        output_dropout: float,
        mode: Mode,
        use_python_loop: bool,
        use_reference_code: bool,
    ) -> None:
        super().__init__(
            heads.n_heads,
            n_in + bool(masked),
            use_python_loop=use_python_loop,
            use_reference_code=use_reference_code,
        )
        self._heads = heads
        self._attention_dropout = require_dropout_rate("attention_dropout", attention_dropout)
        self._output_dropout = require_dropout_rate("output_dropout", output_dropout)
        self.mode = checked_mode(mode)
        # Only overrides use the rest, which the layers in older pickles lack.
        self._d_qk, self._d_v, self._n_parallel_heads = (
            heads.d_qk,
            heads.d_v,
            heads.n_parallel_heads,
        )
        self._share_qk, self._bias, self._masked = heads.share_qk, heads.bias, masked

    @property
    def weight_names(self) -> Sequence[str]:  # type: ignore[override]
        if overridden(self, "create_weights_unbatched"):
            return ()
        inputs = ["query", "value"] if self._heads.share_qk else ["query", "key", "value"]
        return [f"{x}/kernel" for x in [*inputs, "output"]] + [f"{x}/bias" for x in inputs]

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        return () if overridden(self, "create_weights_unbatched") else self._heads.matrix_axes

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        if self._runs_head_by_head:
            super().init_weights_and_state(input_signature)
        else:
            inputs = as_items(input_signature)
            self.weights, self.state = self._weights_of_heads(inputs), self._blank_state(inputs)

    @built_in
    def create_weights_unbatched(self, input_signature: shapes.Signature, rng: Key) -> Tree:
        return row_of(self._drawn_weights(as_items(input_signature), rng), 0)

    @built_in
    def forward(self, inputs: Tree) -> Array:
        return super().forward(inputs) if self._has_custom_forward else self._all_heads(inputs)

    # All heads together

    def _drawn_weights(self, inputs: Tree, rng: Key) -> Tree:
        """Returns new weights for all heads. The inputs' signatures need no batch axis."""
        raise NotImplementedError

    def _blank_state(self, inputs: Tree) -> Tree:
        """Returns the state that `init` gives."""
        return ()

    def _in_heads(self, *inputs: Array) -> Array:
        """Maps the layer's inputs to the results of the heads, `[batch * n_heads, length, d_v]`."""
        raise NotImplementedError

    def _all_heads(self, inputs: Tree) -> Array:
        results = self._in_heads(*as_items(inputs))
        return self._with_output_dropout(self._heads.combine(self.weights, results))

    def _in_groups(self, function: Function, *arrays: Array) -> Array:
        """Applies `function` to at most `n_parallel_heads` rows of the arrays at a time."""
        return in_groups(function, self._heads.n_parallel_heads, *arrays)

    def _with_output_dropout(self, y: Array) -> Array:
        if not self._output_dropout:
            return y
        return apply_broadcasted_dropout(y, self._output_dropout, random.fold_in(self.rng, 0))

    def _attend_fn(self, causal: bool) -> Function:
        """Returns `attend` with this call's dropout, and a mask for negative key positions."""
        mask = partial(
            mask_self_attention, causal=causal, exclude_self=self._heads.share_qk, masked=True
        )
        if not self._attention_dropout:
            return partial(attend, mask_fn=mask)
        key = random.fold_in(self.rng, 1)
        return partial(attend, mask_fn=mask, dropout=self._attention_dropout, rng=key)

    # One head at a time

    @property
    def _runs_head_by_head(self) -> bool:
        return bool(overridden(self, *PER_HEAD_METHODS))

    @property
    def _has_custom_forward(self) -> bool:
        return bool(overridden(self, *PER_HEAD_METHODS, "forward_and_or_backward"))

    @property
    def _is_incremental(self) -> bool:
        return False

    @property
    def _state_is_a_record(self) -> bool:
        return super()._state_is_a_record if self._runs_head_by_head else self.mode != "predict"

    def _weights_of_heads(self, inputs: Tree) -> Tree:
        if overridden(self, "create_weights_unbatched"):
            return super()._weights_of_heads(inputs)
        return self._drawn_weights(inputs, self.rng)

    def _output_and_state(
        self, inputs: Tree, weights: Tree, state: Tree, rng: Key, update_state: bool
    ) -> tuple[Array, Tree]:
        if self._runs_head_by_head:
            return super()._output_and_state(inputs, weights, state, rng, update_state)
        return run_apart(self, self._all_heads, inputs, weights, state, rng, update_state)

    @contextlib.contextmanager
    def _one_head(
        self, weights: Tree, rng: Key | None, x: Array, source: Array, mask: Array
    ) -> Iterator[tuple[Tree, Function]]:
        """Lets the code for all heads serve one head on one example, with the key `rng`.

        Yields its `(queries, keys, values, key positions)` with one row each, and a function from
        that row's result to the head's output.
        """
        head = dataclasses.replace(self._heads, n_heads=1)
        weights, x, source, mask = as_one_row((weights, x, source, mask))
        with bound(self, (), (), rng):
            yield (
                (*head.project(weights, x, source), head.key_positions(source, mask)),
                lambda results: self._with_output_dropout(head.combine(weights, results))[0],
            )
