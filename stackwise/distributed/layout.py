"""Where the arrays of a run live, and how a function of a batch runs on them."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.paths import walk
from stackwise.base.variables import Variable
from stackwise.distributed import processes
from stackwise.distributed.meshes import make_mesh
from stackwise.distributed.rules import Rule, Spec, Splitter
from stackwise.fastmath import kernels
from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.backends.jax.sharding import is_spread, put
from stackwise.fastmath.collectives import (
    BATCH,
    COPIED_BATCH,
    assuming_batch_axis,
    lacks_batch_axis,
)
from stackwise.fastmath.types import Array, Function, Key, Shape, Tree

Placement: TypeAlias = tuple[Shape, "jax.sharding.Sharding"]
Sharding: TypeAlias = "Rule | Callable[[], Rule] | Sequence[Sharding] | None"


def n_rows(batch: Tree) -> int:
    """Returns the batch size: the length of the first array that is not a scalar, or else 0."""
    return next((np.shape(x)[0] for x in fastmath.tree_leaves(batch) if np.ndim(x)), 0)


def map_rows(f: Function, batch: Tree, other: Function = lambda x: x) -> Tree:
    """Applies `f` to the arrays whose length is the batch size, and `other` to the rest."""
    rows = (n_rows(batch),)
    return fastmath.nested_map(lambda x: f(x) if np.shape(x)[:1] == rows else other(x), batch)


class Layout:
    """A mesh, and sharding rules for `model`. On one device it has no mesh, and changes nothing.

    With `allows_uneven_batches`, a training batch that does not divide among the devices gets a
    warning instead of an error.

    Attributes:
        is_per_device: Whether each device runs the model on its own rows, with the axis 'batch'
            bound. Otherwise the model sees the whole batch, and the compiler divides the work.
        n_batch_parts: The size of the mesh's axis 'batch'.
    """

    def __init__(
        self,
        model: Layer,
        mesh: jax.sharding.Mesh | None = None,
        sharding: Sharding = None,
        *,
        allows_uneven_batches: bool = False,
    ) -> None:
        self.allows_uneven_batches = allows_uneven_batches
        self.is_per_device = False
        self.n_devices: int = 1 if mesh is None else mesh.size
        self.mesh = mesh if self.n_devices > 1 else None
        self._sizes: dict[str, int] = {BATCH: 1} if mesh is None else dict(mesh.shape)
        self.n_batch_parts = self._sizes[BATCH]
        self.spans_processes = fastmath.process_count() > 1
        if self.spans_processes and self.n_devices != fastmath.global_device_count():
            raise ValueError(
                f"A run in several processes uses all their {fastmath.global_device_count()} "
                f"devices; got {self.n_devices}. Leave out n_devices, or enlarge the mesh."
            )
        self._splitters: dict[Variable, list[Splitter]] = collections.defaultdict(list)
        for rule in _as_rules(sharding):
            if missing := [axis for axis in rule.mesh_axes if axis not in self._sizes]:
                raise ValueError(
                    f"{type(rule).__name__} divides weights along '{missing[0]}', but the mesh is "
                    f"{self._sizes}. Give it that axis, as in mesh={{'{missing[0]}': 2}}."
                )
            for layer, splitter in rule.splitters(model):
                self._splitters[layer.own_weights].append(splitter)
        self.has_rules = bool(self._splitters) and self.mesh is not None
        self._paths = {p.layer.own_weights: p.path for p in walk(model)} if self.has_rules else {}

    def lacks_per_device_mode(self, error: Exception) -> bool:
        """Tells whether an error comes from a collective over 'batch', which needs `per_device`."""
        return not self.is_per_device and lacks_batch_axis(error)

    def per_device(self) -> Self:
        """Returns a copy of this layout in which each device runs the model on its own rows."""
        if not fastmath.is_backend("jax"):
            raise NotImplementedError("parallelism='per_device' needs the 'jax' backend.")
        layout = copy.copy(self)
        layout.is_per_device, layout.mesh = True, self.mesh or make_mesh(batch=1)
        return layout

    def __str__(self) -> str:
        if self.n_devices == 1:
            if not fastmath.is_backend("jax"):
                return "1 device"
            return f"1 device ({jax.local_devices()[0].device_kind})"
        assert self.mesh is not None
        ids = sorted(device.id for device in self.mesh.devices.flat)
        where = f"{fastmath.process_count()} processes" if self.spans_processes else f"ids {ids}"
        axes = ", ".join(f"{name}={size}" for name, size in self._sizes.items())
        kind = self.mesh.devices.flat[0].device_kind
        return f"{self.n_devices} devices ({kind}, {where}) as the mesh {axes}"

    # Weights, state and the optimizer's slots

    def placed_weights(self, variable: Variable, weights: Tree) -> Tree:
        """Shards the value of one variable by the rules, or replicates it if none applies."""

        def placed(x: Array) -> Array:
            spec: Spec = (None,) * np.ndim(x)
            for split in self._splitters.get(variable, ()):
                try:
                    spec = split(np.shape(x), spec, self._sizes)
                except ValueError as error:
                    raise ValueError(f"Cannot shard {self._paths[variable]}: {error}") from None
            return put(x, self.sharding(*spec))

        return fastmath.nested_map(placed, weights)

    def place_model(self, model: Layer) -> None:
        """Moves the model's weights and state into this layout, from wherever they are."""
        layers = [place.layer for place in walk(model)]
        values = {v: v.value for layer in layers for v in (layer.own_weights, layer.own_state)}
        leaves = fastmath.tree_leaves(list(values.values()))
        local = [x for x in leaves if getattr(x, "is_fully_addressable", True)]
        if self.spans_processes and local and not processes.all_agree(len(local), local):
            raise ValueError(
                "The processes hold different weights or state. Let `Loop` initialise the model, "
                "or give `init` the same key in each."
            )
        for variable, value in values.items():
            if self.mesh is None and any(map(is_spread, fastmath.tree_leaves(value))):
                variable.value = fastmath.nested_map(lambda x: jnp.asarray(np.asarray(x)), value)
            elif self.mesh is not None and fastmath.tree_leaves(value):
                variable.value = self.placed_weights(variable, value)  # State is replicated.

    def placements_of(self, weights: Tree) -> list[Placement]:
        """Returns the shape and the sharding of each weight, in flat order."""
        return [(x.shape, x.sharding) for x in fastmath.tree_leaves(weights)]

    def placed_like(
        self, placements: Sequence[Placement], trees: Sequence[Tree]
    ) -> tuple[Tree, ...]:
        """Shards one tree per weight, such as its slots, like that weight.

        Arrays whose shape is not the weight's are replicated.
        """

        def placed(placement: Placement, x: Array) -> Array:
            shape, sharding = placement
            return put(x, sharding if np.shape(x) == shape else self.sharding())

        return tuple(
            fastmath.nested_map(functools.partial(placed, placement), tree)
            for placement, tree in zip(placements, trees, strict=True)
        )

    def replicated(self, tree: Tree) -> Tree:
        """Gives every device a whole copy of each array."""
        return fastmath.nested_map(lambda x: put(x, self.sharding()), tree)

    def sharding(self, *spec: str | tuple[str, ...] | None) -> jax.NamedSharding:
        """Returns the sharding that divides each axis of an array along the mesh axes in `spec`.

        Mesh axes of size 1 and trailing Nones are dropped, as JAX drops them from the shardings of
        its results. An equivalent sharding in another form would make `jit` compile again.
        """
        assert self.mesh is not None
        trivial_axes = [axis for axis, size in self._sizes.items() if size == 1]
        axes = [None if axis in trivial_axes else axis for axis in spec]
        while axes and axes[-1] is None:
            axes.pop()
        return jax.NamedSharding(self.mesh, jax.P(*axes))

    # Batches

    def placed_batch(self, batch: Tree) -> Tree:
        """Gives each device its rows of a batch that is the same in every process."""
        if self.mesh is None:
            return batch
        sharding = self.sharding(BATCH if self.divides(batch) else None)
        return map_rows(lambda x: put(x, sharding), batch, self.replicated)

    def divides(self, batch: Tree) -> bool:
        """Tells whether the devices get equal parts of the batch."""
        return n_rows(batch) % self.n_batch_parts == 0

    def require_division(self, size: int) -> None:
        """Refuses a batch size that does not give the devices equal parts."""
        if size % self.n_batch_parts:
            raise ValueError(
                f"A batch of {size} does not divide among {self.n_batch_parts} devices. Make the "
                f"batch size a multiple of {self.n_batch_parts}, or use fewer devices."
            )

    @contextlib.contextmanager
    def tracing(self, batch: Tree) -> Iterator[Tree]:
        """Yields the part of a batch that one call of the model sees, for inferring shapes.

        In per-device mode that is one device's rows, and collectives may use the axis 'batch'.
        """
        n_parts = self.n_batch_parts if self.is_per_device else None
        with assuming_batch_axis(n_parts):
            if n_parts:
                batch = map_rows(lambda x: x[: math.ceil(len(x) / n_parts)], batch)
            yield batch

    def call(self, f: Function, shared: Tree, batch: Tree, key: Key) -> Tree:
        """Computes `f(shared, batch, key)`, for a caller that is under `jit`.

        In per-device mode each device gets its own rows and key, and the results are averaged.
        """
        if self.mesh is None:
            return f(shared, batch, key)
        if not self.is_per_device:  # If the rows do not divide, XLA pads them and masks the rest.
            with kernels.under("sharding"):
                return f(shared, map_rows(lambda x: put(x, self.sharding(BATCH)), batch), key)

        def on_one_device(shared: Tree, batch: Tree, key: Key) -> Tree:
            results = f(shared, batch, fastmath.random.fold_in(key, fastmath.axis_index(BATCH)))
            return fastmath.nested_map(_mean_over_devices, results)

        whole = jax.P()
        rows = jax.P(BATCH) if self.divides(batch) else whole
        if not self.divides(batch):  # A layer that gathers the rows must not get each one n times.
            f = jax.vmap(f, in_axes=None, out_axes=None, axis_name=COPIED_BATCH, axis_size=1)
        specs = (whole, map_rows(lambda _: rows, batch, lambda _: whole), whole)
        # With `check_vma`, JAX would sum the gradients of `shared` over the devices by itself.
        mapped: Function = jax.shard_map(
            on_one_device, mesh=self.mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
        return mapped(shared, batch, key)


def _mean_over_devices(x: Array) -> Array:
    """Returns the devices' mean, or for integers and booleans the first device's value."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return fastmath.pmean(x, BATCH)
    first = jnp.where(fastmath.axis_index(BATCH) == 0, x, jnp.zeros_like(x))
    return fastmath.psum(first, BATCH).astype(x.dtype)


def _as_rules(sharding: Sharding) -> list[Rule]:
    rules = [x() if callable(x) else x for x in fastmath.tree_leaves(sharding)]
    if not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(
            f"sharding must be rules, such as [TensorParallel(), FullyShard()]; got {sharding!r}."
        )
    return rules
