"""A rewritten model, and how its weights and state correspond to the original's."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy

from stackwise import fastmath
from stackwise.base import Layer, nesting
from stackwise.base.binding import Binding, Slot, read
from stackwise.base.likeness import Likeness
from stackwise.base.paths import paths_of_leaves, walk
from stackwise.combinators import Serial
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import stack_leaves
from stackwise.fastmath.types import Key, Tree
from stackwise.rewriting.fused_loss import with_fused_loss
from stackwise.rewriting.repeats import Repeated, with_repeats


class Rewritten:
    """An initialised model, with runs of equal blocks scanned and a final loss fused.

    Only `Serial`s are looked into, since other combinators may count on their sublayers' trees. The
    original is not changed, and shares its other layers with `layer`. With `plainly`, or where
    optimizations are off, `layer` is the original.
    """

    def __init__(self, model: Layer, *, plainly: bool = False, may_scan: bool = True) -> None:
        self._may_scan = may_scan
        self.original = self.layer = model
        self._sources: dict[Slot, list[list[Slot]]] = {}
        if not plainly and optimizations_are_on() and fastmath.is_backend("jax"):
            self._likeness, self._shared = Likeness(), _shared_layers(model)
            self._known_holders: dict[int, bool] = {}
            self.layer = self._rewrite(model)
        groups = itertools.chain(*self._sources.values())
        self._stacked_away = dict.fromkeys(itertools.chain(*groups), _StackedAway())

    def pure_fn(self, x: Tree, weights: Tree, state: Tree, rng: Key) -> tuple[Tree, Tree]:
        """Is the original's `pure_fn`, on weights and state that are nested like `packed`'s."""
        with Binding(self.layer) as binding:
            binding.values.update(self._stacked_away)
            binding.paths = paths_of_leaves(self.original)
            return self.layer.pure_fn(x, weights, state, rng)

    def packed(self) -> tuple[Tree, Tree]:
        """Returns the original's current weights and state, as `layer` takes them."""
        with self._stacking(read, stacked):
            return self.layer.weights, self.layer.state

    def unpacked(self, weights: Tree, state: Tree) -> dict[Slot, Tree]:
        """Undoes `packed`: returns the values for the original's slots."""
        values = nesting.scatter_weights(self.layer, weights)
        values |= nesting.scatter_state(self.layer, state)
        for own_slot, groups in self._sources.items():
            for slots, tree in zip(groups, values.pop(own_slot), strict=True):
                values.update(zip(slots, unstacked(tree, len(slots)), strict=True))
        return values

    def weight_origins(self) -> list[numpy.ndarray]:
        """Returns, for each of `layer`'s weights in flat order, its index among the original's.

        One that is stacked has a vector of them.
        """
        counter = itertools.count()
        slots = (place.layer._weights_slot for place in walk(self.original))
        numbered = {
            slot: fastmath.nested_map(lambda _: numpy.array(next(counter)), read(slot))
            for slot in dict.fromkeys(slots)
        }
        with self._stacking(lambda slot: numbered.get(slot, ()), stack_leaves) as binding:
            binding.values.update(numbered)
            return fastmath.tree_leaves(self.layer.weights)

    @contextlib.contextmanager
    def _stacking(
        self, value_of: Callable[[Slot], Tree], stack: Callable[[list[Tree]], Tree]
    ) -> Iterator[Binding]:
        values = {
            own_slot: [stack([value_of(slot) for slot in slots]) for slots in groups]
            for own_slot, groups in self._sources.items()
        }
        with Binding(self.layer) as binding:
            binding.values.update(values)
            yield binding

    def _rewrite(self, layer: Layer) -> Layer:
        if id(layer) in self._shared or not _runs_sublayers_as_they_are(layer):
            return layer
        sublayers = list(layer.sublayers)
        if isinstance(layer, Serial):
            if (
                layer is self.original
                and len(sublayers) == 2
                and id(sublayers[0]) not in self._shared
            ):
                sublayers = with_fused_loss(*sublayers)
            sublayers = with_repeats(sublayers, [self._kind_of(each) for each in sublayers])
        for sublayer in sublayers:
            self._sources |= sublayer.sources if isinstance(sublayer, Repeated) else {}
        sublayers = [self._rewrite(sublayer) for sublayer in sublayers]
        if all(new is old for new, old in itertools.zip_longest(sublayers, layer.sublayers)):
            return layer
        rewritten = copy.copy(layer)
        rewritten._sublayers = sublayers
        return rewritten

    def _kind_of(self, layer: Layer) -> int | None:
        kind = self._likeness.kind_of(layer) if self._may_scan else None
        return None if kind is None or self._holds_a_shared_layer(layer) else kind

    def _holds_a_shared_layer(self, layer: Layer) -> bool:
        if id(layer) not in self._known_holders:
            inside = any([self._holds_a_shared_layer(each) for each in layer.sublayers])  # noqa: C419
            self._known_holders[id(layer)] = inside or id(layer) in self._shared
        return self._known_holders[id(layer)]


def _runs_sublayers_as_they_are(layer: Layer) -> bool:
    is_serial = type(layer).forward is Serial.forward and not layer.has_backward
    return is_serial or not layer._is_part_of_paths


def _shared_layers(model: Layer) -> set[int]:
    """Returns the ids of the layers that are used more than once."""
    layers = [place.layer for place in walk(model)]
    n_uses = collections.Counter(sub._weights_slot for each in layers for sub in each.sublayers)
    return {id(layer) for layer in layers if n_uses[layer._weights_slot] > 1}


class _StackedAway:
    """Fails a user's code that reaches into a scanned block, where it would get no gradient."""

    def __getattr__(self, name: str) -> None:
        raise RuntimeError("This layer is being scanned.")


def stacked(trees: Sequence[Tree]) -> Tree:
    """Stacks corresponding leaves along a new first axis."""
    return stack_leaves(trees, active().stack)


def unstacked(tree: Tree, n: int) -> list[Tree]:
    """Undoes `stacked`."""
    slices = [active().unstack(leaf) for leaf in fastmath.tree_leaves(tree)]
    return [fastmath.tree_unflatten([x[i] for x in slices], tree, [None])[0] for i in range(n)]
