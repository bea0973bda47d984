"""Where weights, state and random keys live while layers run.

A layer keeps its own weights in one `Variable` and its own state in another. During a call, a
`Binding` overlays the variables: reads look in the open bindings first, and writes go to the
innermost one. The layer objects stay untouched, so a failed trace leaves no tracer behind, and
threads can share a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from stackwise.base.keys import Keys
from stackwise.base.variables import ShadowVariable, Variable
from stackwise.errors import TracedStateError
from stackwise.fastmath.backends import active
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import is_empty, leaves_with_positions
from stackwise.fastmath.types import Key, Tree

if TYPE_CHECKING:
    from stackwise.base.equality import SignatureMemo
    from stackwise.base.layer import Layer
    from stackwise.base.modes import Viewer

_innermost: ContextVar[Binding | None] = ContextVar("binding", default=None)

current_binding = _innermost.get


class InitProgress:
    """What one outermost `init` has done so far."""

    def __init__(self, keeps_weights: bool, output_signatures: SignatureMemo) -> None:
        self.keeps_weights, self.output_signatures = keeps_weights, output_signatures
        self.done: set[Variable] = set()
        # Moves one layer's new weights to their devices, so that the model is never whole on one.
        self.place: Callable[[Variable, Tree], Tree] | None = None
        self.needs_only_shapes = False  # Since all that it makes will be replaced or dropped.


class Binding:
    """An overlay on variables, open inside a `with` block."""

    def __init__(self, layer: Layer, rng: Key | None = None) -> None:
        """Prepares a call of `layer`. Without `rng`, keys go on from the enclosing binding."""
        self.outer = outer = current_binding()
        self.values: dict[Variable, Tree] = {}
        self.changed_state: set[Variable] = set()
        self.trace = active().current_trace()
        # State that a transformation inside a layer's `forward` wrote, and that died with it.
        self.stranded_state: set[Variable] = set()
        # The weights that `pure_fn(use_cache=True)` was last given, and under which trace.
        self.cached_weights: dict[Variable, tuple[object, Tree]] = {}
        self.viewer: Viewer | None = outer.viewer if outer else None
        self.init: InitProgress | None = None
        # While a program is traced: the path of each layer, for the profiler.
        self.paths: dict[Variable, str] | None = outer.paths if outer else None
        # Set while only shapes are wanted; values computed then are thrown away.
        self.signatures: SignatureMemo | None = outer.signatures if outer else None
        self.keys: Keys
        if outer and rng is None:
            self.keys = outer.keys
        else:
            key = None if rng is None else active().raw_key(rng)
            self.keys = Keys(layer, key, outer.keys if outer else None)

    def __enter__(self) -> Self:
        self._token = _innermost.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _innermost.reset(self._token)

    def holder_of(self, variable: Variable) -> Binding | None:
        """Returns the innermost binding, from this one outwards, that overlays `variable`."""
        binding: Binding | None = self
        while binding is not None and variable not in binding.values:
            binding = binding.outer
        return binding

    def cached_for_this_trace(self, variables: Iterable[Variable]) -> dict[Variable, Tree]:
        """Returns the weights that earlier uses of shared layers were given, for their markers."""
        cached = self.outer.cached_weights if self.outer else {}
        return {v: cached[v][1] for v in variables if v in cached and cached[v][0] == self.trace}

    def record_state(self, changes: dict[Variable, Tree]) -> None:
        """Overlays new state, and notes that it is new."""
        self.values.update(changes)
        self.changed_state.update(changes)
        if changes and active().current_trace() != self.trace:
            self.stranded_state.update(key for key, x in changes.items() if is_traced(x))

    def pass_state_outwards(self) -> None:
        """Hands the state that changed to the enclosing binding, or else to the layers."""
        changes = {variable: self.values[variable] for variable in self.changed_state}
        if self.outer is not None:
            self.outer.record_state(changes)
            return
        refuse_traced_state(list(changes.values()))
        for variable, value in changes.items():
            variable.value = value


def read(variable: Variable) -> Tree:
    """Returns the variable's value as the open bindings see it."""
    binding = current_binding()
    holder = binding and binding.holder_of(variable)
    value = holder.values[variable] if holder else variable.value
    if isinstance(variable, ShadowVariable) and is_empty(value):
        return read(variable.original)
    return value


def write(values: dict[Variable, Tree]) -> None:
    """Writes to the innermost binding, or to the variables themselves if none is open."""
    if binding := current_binding():
        binding.values.update(values)
    else:
        for variable, value in values.items():
            variable.value = value


def write_state(values: dict[Variable, Tree]) -> None:
    """Like `write`, and notes what changed, because new state outlives the call."""
    binding = current_binding()
    if binding is None or binding.init is not None:
        write(values)
        return
    binding.stranded_state.difference_update(values)
    changes = {key: x for key, x in values.items() if not _is_same(x, read(key))}
    if binding.signatures is None:
        refuse_traced_state([x for key, x in changes.items() if not binding.holder_of(key)])
    binding.record_state(changes)


def _is_same(tree: Tree, other: Tree) -> bool:
    """Tells whether two trees hold the very same arrays, in the same places."""
    ours, theirs = dict(leaves_with_positions(tree)), dict(leaves_with_positions(other))
    if not ours:
        return tree is other
    return ours.keys() == theirs.keys() and all(ours[place] is theirs[place] for place in ours)


def refuse_traced_state(values: list[Tree]) -> None:
    """Refuses values that are valid only inside a transformation, and so cannot be stored."""
    if is_traced(values):
        raise TracedStateError(
            "State computed under jit, grad or vmap cannot be stored on a layer. Call "
            "`model.pure_fn(x, weights, state, rng)`, which returns the new state. If another "
            "layer holds this one, it must list it in `self._sublayers`."
        )
