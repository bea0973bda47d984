"""A rewritten model, and how its weights and state correspond to the original's."""

import collections
import contextlib
import copy as copying
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy

from stackwise import fastmath
from stackwise.base import Layer, nesting
from stackwise.base.binding import Binding, read
from stackwise.base.copying import Copier, copy_tree
from stackwise.base.equality import StructureIds
from stackwise.base.paths import paths_of_leaves, walk
from stackwise.base.variables import Variable
from stackwise.combinators.serial import runs_in_order
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.trees import stack_leaves
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.rewriting.fused_loss import FusedLoss, head_size
from stackwise.rewriting.repeats import Repeated, with_repeats


class Rewritten:
    """An initialised model, with runs of equal blocks scanned and a final loss fused.

    The original is not changed, and shares its other layers with `layer`. With `plainly`, where
    optimizations are off, or if there is nothing to gain, `layer` is the original. Without scans,
    its weights and state nest like the original's. `loss_chunk_size` is that of `FusedLoss`.
    """

    def __init__(
        self,
        model: Layer,
        *,
        plainly: bool = False,
        may_scan: bool = True,
        loss_chunk_size: int = 0,
    ) -> None:
        self.original = self.layer = model
        if not plainly and optimizations_are_on() and fastmath.is_backend("jax"):
            self.layer = _Rewriter(model, may_scan).rewrite(loss_chunk_size)
        scans = [place.layer for place in walk(self.layer) if isinstance(place.layer, Repeated)]
        # For each variable of a scan: per entry, the original's variables that are stacked there.
        self._sources = {own: groups for scan in scans for own, groups in scan.sources.items()}
        groups = itertools.chain(*self._sources.values())
        self._placeholders = dict.fromkeys(itertools.chain(*groups), _ScannedAway())

    @property
    def is_rewritten(self) -> bool:
        """Whether `layer` differs from the original."""
        return self.layer is not self.original

    @property
    def has_fused_loss(self) -> bool:
        """Whether `layer` can run its last layers and its loss in chunks."""
        return isinstance(self.layer, FusedLoss)

    @property
    def has_scans(self) -> bool:
        """Whether some of `layer`'s weights are stacked."""
        return bool(self._sources)

    def pure_fn(self, x: Tree, weights: Tree, state: Tree, rng: Key) -> tuple[Tree, Tree]:
        """Like the original's `pure_fn`, on weights and state that are nested as by `packed`."""
        with Binding(self.layer) as binding:
            binding.values.update(self._placeholders)
            binding.paths = paths_of_leaves(self.original)
            return self.layer.pure_fn(x, weights, state, rng)

    def packed(self) -> tuple[Tree, Tree]:
        """Returns the original's current weights and state, nested as `layer` takes them.

        The arrays of scanned blocks are still `Slices`, and `joined` stacks those.
        """
        with self._stacking(read, sliced):
            return self.layer.weights, self.layer.state

    def unpacked(self, weights: Tree, state: Tree) -> dict[Variable, Tree]:
        """Undoes `packed`: returns the values for the original's variables."""
        values = nesting.scatter_weights(self.layer, weights)
        values |= nesting.scatter_state(self.layer, state)
        for own, groups in self._sources.items():
            for group, tree in zip(groups, values.pop(own), strict=True):
                values.update(zip(group, unsliced(tree, len(group)), strict=True))
        return values

    def weight_origins(self) -> list[numpy.ndarray]:
        """Returns, for each of `layer`'s weights in flat order, its index among the original's.

        One that is stacked has a vector of them.
        """
        counter = itertools.count()
        numbered = {
            variable: fastmath.nested_map(lambda _: numpy.array(next(counter)), read(variable))
            for variable in dict.fromkeys(place.layer.own_weights for place in walk(self.original))
        }
        with self._stacking(lambda variable: numbered.get(variable, ()), stack_leaves) as binding:
            binding.values.update(numbered)
            return fastmath.tree_leaves(self.layer.weights)

    @contextlib.contextmanager
    def _stacking(
        self, value_of: Callable[[Variable], Tree], stack: Callable[[list[Tree]], Tree]
    ) -> Iterator[Binding]:
        """Opens a binding in which each scan has the stacked values of its blocks."""
        values = {
            own: [stack([value_of(variable) for variable in group]) for group in groups]
            for own, groups in self._sources.items()
        }
        with Binding(self.layer) as binding:
            binding.values.update(values)
            yield binding


class _Rewriter:
    """Looks only into plain `Serial`s, since other combinators may rely on their trees."""

    def __init__(self, model: Layer, may_scan: bool) -> None:
        self._model, self._may_scan = model, may_scan
        self._structures, self._shared = StructureIds(), _shared_layers(model)
        self._holds_shared: dict[int, bool] = {}
        self._head_size = 0
        if runs_in_order(model) and len(model.sublayers) == 2:
            network, loss = model.sublayers
            self._head_size = 0 if id(network) in self._shared else head_size(network, loss)

    def rewrite(self, loss_chunk_size: int) -> Layer:
        """Returns the model with scans and a fused loss, or the model itself."""
        result = copy_tree(self._model, self._with_scans)
        if self._head_size:
            network, loss = result.sublayers
            return FusedLoss(network, loss, self._head_size, loss_chunk_size)
        return result

    def _with_scans(self, layer: Layer, copy: Copier) -> Layer:
        only_joins = not layer.traits.is_in_paths
        if not self._may_scan or id(layer) in self._shared:
            return layer
        if not (runs_in_order(layer) or only_joins):
            return layer
        regrouped = copying.copy(layer)
        if runs_in_order(layer):
            kinds = [self._kind_of(each) for each in layer.sublayers]
            if self._head_size and layer is self._model.sublayers[0]:
                kinds[-self._head_size :] = [None] * self._head_size
            regrouped._sublayers = with_repeats(layer.sublayers, kinds)
        new = copy(regrouped)
        is_unchanged = list(map(id, new.sublayers)) == list(map(id, layer.sublayers))
        return layer if is_unchanged else new

    def _kind_of(self, layer: Layer) -> int | None:
        return None if self._holds_a_shared_layer(layer) else self._structures.of(layer)

    def _holds_a_shared_layer(self, layer: Layer) -> bool:
        if id(layer) not in self._holds_shared:
            inside = any(map(self._holds_a_shared_layer, layer.sublayers))
            self._holds_shared[id(layer)] = inside or id(layer) in self._shared
        return self._holds_shared[id(layer)]


def _shared_layers(model: Layer) -> set[int]:
    """Returns the ids of the layers that are used more than once."""
    layers = [place.layer for place in walk(model)]
    n_uses = collections.Counter(sub.own_weights for each in layers for sub in each.sublayers)
    return {id(layer) for layer in layers if n_uses[layer.own_weights] > 1}


class _ScannedAway:
    """Stands for a scanned layer's weights, so that code which reads them from outside fails.

    It would otherwise get a constant, and the weights no gradient from it.
    """

    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError("The weights of a scanned block were used outside it.")

    __getattr__ = __getitem__ = __iter__ = _refuse


class Slices:
    """Stands for a stack of arrays, so that large trees can be stacked one leaf at a time."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays


def sliced(trees: Sequence[Tree]) -> Tree:
    """Gathers corresponding leaves in `Slices`."""
    return stack_leaves(trees, Slices)


def unsliced(tree: Tree, n: int) -> list[Tree]:
    """Undoes `sliced`."""
    slices = [leaf.arrays for leaf in fastmath.tree_leaves(tree)]
    return [fastmath.tree_unflatten([x[i] for x in slices], tree, [None])[0] for i in range(n)]


def joined(tree: Tree) -> Tree:
    """Stacks the `Slices` in a tree along a new first axis."""
    stack = active().stack
    return fastmath.nested_map(lambda x: stack(x.arrays) if isinstance(x, Slices) else x, tree)


def stacked(trees: Sequence[Tree]) -> Tree:
    """Stacks corresponding leaves along a new first axis."""
    return joined(sliced(trees))


def unstacked(tree: Tree, n: int) -> list[Tree]:
    """Undoes `stacked`."""
    return unsliced(fastmath.nested_map(lambda x: Slices(active().unstack(x)), tree), n)
