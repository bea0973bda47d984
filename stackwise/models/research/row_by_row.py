"""Lets any causal decoder predict after sources of unequal lengths.

Layers count positions once for the whole batch, and remember all that they are given. So here each
row is a batch of its own, with its own caches, and the places after its target are never fed.
"""

import math
from functools import partial

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import current_binding, read, write_state
from stackwise.base.carrying import StateCarrier
from stackwise.base.initialising import init_sublayer
from stackwise.base.modes import Mode, checked_mode, state_is_a_cache
from stackwise.base.paths import walk
from stackwise.base.stack import as_items, as_stack
from stackwise.base.traits import STOCK
from stackwise.base.variables import Variable
from stackwise.combinators.wrappers import Wrapper
from stackwise.fastmath import numpy as np
from stackwise.fastmath.transforms import is_traced, while_loop
from stackwise.fastmath.trees import is_empty, stack_leaves
from stackwise.fastmath.types import Array, Function, Tree
from stackwise.models.research.joining import n_unpadded

_BY_ROW = "by_row"


class RowByRow(Wrapper):
    """Runs `decoder` on the vectors of `(*vectors, source, target)`, from `ConcatWithPadding`.

    Weights, state and paths are the decoder's. In predict mode each of its caches becomes
    `{'by_row': the caches of the rows, stacked}`, unless the first call is not compiled and its
    sources are equally long.
    """

    traits = STOCK.replace(state="fixed", is_transparent=True)

    def __init__(self, decoder: Layer, mode: Mode) -> None:
        super().__init__(decoder)
        self._n_in, self._n_out = decoder.n_in + 2, decoder.n_out + 2
        self.mode = checked_mode(mode)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        init_sublayer(self.sublayer, as_stack(input_signature[:-2]))

    def forward(self, inputs: Tree) -> Tree:
        xs, (source, target) = tuple(inputs[:-2]), inputs[-2:]
        binding = current_binding()
        wants_only_shapes = binding is not None and binding.signatures is not None
        if self.mode != "predict" or wants_only_shapes or not self._cache_variables():
            ys = self._decode(xs)
        elif xs[0].shape[1] > target.shape[1]:
            ys = self._start(xs, n_unpadded(source), target.shape[1])
        else:
            ys = self._continue(xs)
        return (*ys, source, target)

    def _start(self, xs: Tree, n_source: Array, n_target: int) -> Tree:
        """Reads each row up to the end of its target, and gives zeros for the places after that."""
        batch, length, _ = xs[0].shape
        if not is_traced(n_source) and np.all(n_source == n_source[0]):
            return _padded(self._decode(_piece(xs, 0, int(n_source[0]) + n_target)), length)
        unused = fastmath.nested_map(partial(_first_row, batch=batch), self._caches())

        def read_row(row: Tree) -> Tree:
            return self._read(row[0], row[1], n_target, unused)

        return self._in_each_row(read_row, (_as_batches(xs), n_source), is_vectorised=False)

    def _read(self, xs: Tree, n_source: Array, n_target: int, caches: list[Tree]) -> Tree:
        """Feeds the first `n_source + n_target` places of one row; returns outputs and caches.

        Compiled code needs pieces of fixed sizes. The first is as long as the target, and makes the
        caches. Then come chunks for as long as one fits, and then single places.
        """
        length, end = xs[0].shape[1], n_source + n_target
        n_first = n_target if is_traced(end) else int(end)
        ys, caches = self._feed(_piece(xs, 0, n_first), caches)
        ys = _padded(ys, length)
        if not is_traced(end):
            return ys, caches

        def fits(size: int, carry: Tree) -> Array:
            return carry[0] + size <= end

        def feed_next(size: int, carry: Tree) -> Tree:
            start, ys, caches = carry
            new, caches = self._feed(_piece(xs, start, size), caches)
            update = partial(fastmath.dynamic_update_slice_in_dim, axis=1)
            return start + size, tuple(map(update, ys, new, [start] * len(ys))), caches

        carry = np.asarray(n_first, np.int32), ys, caches
        for size in sorted({math.isqrt(length - n_target), 1}, reverse=True):
            carry = while_loop(partial(fits, size), partial(feed_next, size), carry)
        return carry[1:]

    def _continue(self, xs: Tree) -> Tree:
        caches = self._caches()
        if not any(isinstance(cache, dict) and _BY_ROW in cache for cache in caches):
            return self._decode(xs)
        caches = [cache if is_empty(cache) else cache[_BY_ROW] for cache in caches]
        if any(len(leaf) != len(xs[0]) for leaf in fastmath.tree_leaves(caches)):
            raise ValueError("The batch size changed within a sequence. Call `init` for a new one.")
        rows = _as_batches(xs), caches
        return self._in_each_row(lambda row: self._feed(*row), rows, is_vectorised=True)

    def _in_each_row(self, f: Function, rows: Tree, is_vectorised: bool) -> Tree:
        """Maps `f`, which gives outputs and caches, over the first axis; stores the caches."""
        batch = len(rows[0][0])
        if batch == 1 or not is_traced(rows):  # Uncompiled, a layer can say that its cache is full.
            results = [f(fastmath.nested_map(lambda x, i=i: x[i], rows)) for i in range(batch)]
            ys, caches = stack_leaves(results, np.stack)
        else:
            ys, caches = fastmath.vmap(f)(rows) if is_vectorised else fastmath.map(f, rows)
        pairs = zip(self._cache_variables(), caches, strict=True)
        write_state(
            {variable: {_BY_ROW: cache} for variable, cache in pairs if not is_empty(cache)}
        )
        return tuple(y[:, 0] for y in ys)

    def _feed(self, xs: Tree, caches: list[Tree]) -> tuple[Tree, list[Tree]]:
        """Returns the outputs and the new caches. Other changes of state are dropped."""
        carrier = StateCarrier(self.sublayer)
        with carrier.bind(self.sublayer, carrier.read(), self.rng) as binding:
            binding.values.update(zip(self._cache_variables(), caches, strict=True))
            return self._decode(xs), self._caches()

    def _decode(self, xs: Tree) -> Tree:
        return as_items(self.sublayer(as_stack(xs)))

    def _caches(self) -> list[Tree]:
        return [read(variable) for variable in self._cache_variables()]

    def _cache_variables(self) -> list[Variable]:
        return [layer.own_state for layer, _, _ in walk(self.sublayer) if _may_remember(layer)]


def _may_remember(layer: Layer) -> bool:
    """A layer that declares nothing may have a cache, as those written for Trax do."""
    return state_is_a_cache(layer) or not (layer.traits.state or layer.traits.is_pure)


def _first_row(cache: Array, batch: int) -> Array:
    """Cuts an unused cache down to one row. Heads may be merged into its batch axis."""
    has_rows = np.shape(cache) and len(cache) % batch == 0
    return cache[: len(cache) // batch] if has_rows else cache


def _as_batches(xs: Tree) -> Tree:
    """Makes each row a batch of one."""
    return tuple(x[:, None] for x in xs)


def _piece(xs: Tree, start: Array, size: int) -> Tree:
    return tuple(fastmath.dynamic_slice_in_dim(x, start, size, 1) for x in xs)


def _padded(xs: Tree, length: int) -> Tree:
    return tuple(np.pad(x, [(0, 0), (0, length - x.shape[1]), (0, 0)]) for x in xs)
