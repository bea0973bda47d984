"""Where weights, state and random keys live while layers run.

A layer keeps its own weights in one `Slot` and its own state in another. During a call, a
`Binding` overlays the slots: reads look in the open bindings first, and writes go to the innermost
one. The layer objects stay untouched, so a failed trace leaves no tracer behind, and threads can
share a model. Two uses of a layer have the same slots; that is all that sharing means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from stackwise.errors import TracedStateError
from stackwise.fastmath import random
from stackwise.fastmath.backends import active
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.trees import is_empty, leaves_with_positions
from stackwise.fastmath.types import Array, Key, Tree

if TYPE_CHECKING:
    from stackwise.base.layer import Layer
    from stackwise.base.likeness import SignatureMemo
    from stackwise.base.modes import Viewer

_innermost: ContextVar[Binding | None] = ContextVar("binding", default=None)

current_binding = _innermost.get


class Slot:
    """The weights or the state of one layer, without those of its sublayers."""

    is_frozen = False
    n_freezings = 0  # Of all slots, so that a trainer can tell at a glance that none has changed.

    def __init__(self, value: Tree = (), is_initialised: bool = False) -> None:
        self._value = value
        self._fetch: Callable[[], None] | None = None
        self.is_initialised = is_initialised

    @property
    def value(self) -> Tree:
        if fetch := self._fetch:
            fetch()
        return self._value

    @value.setter
    def value(self, value: Tree) -> None:
        if fetch := self._fetch:
            fetch()
        self._value = value

    def set_frozen(self, is_frozen: bool) -> None:
        """Tells trainers whether to leave the value as it is, from their next step on."""
        self.value  # noqa: B018  (Takes the steps that are waiting.)
        self.is_frozen = is_frozen
        Slot.n_freezings += 1

    def lend(self, fetch: Callable[[], None]) -> None:
        """Lets a trainer keep the value, until any use of the slot makes `fetch` give it back."""
        self._fetch, self._value = fetch, ()

    def give_back(self, value: Tree) -> None:
        self._value, self._fetch = value, None

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self.value} | vars(self)


class ShadowSlot(Slot):
    """A predict view's own state, which shows the original's for as long as it is empty.

    So running statistics are shared with the original, and caches are not.
    """

    def __init__(self, original: Slot) -> None:
        super().__init__((), original.is_initialised)
        self.original = original


class Keys:
    """Gives every layer call under one root call its own random key.

    Calls are numbered in the order they start, which tells apart both places in the model and
    uses of a shared layer. The root call has the root key. A key is derived only when it is read.
    """

    def __init__(self, root: Layer, root_key: Key | None, outer: Keys | None) -> None:
        self._root, self._root_key, self._outer = root, root_key, outer
        self._first_number: Array = 0
        self.n_calls = 0
        self._running: dict[int, int | Key] = {}  # By layer id: the call's number, or a given key.

    @property
    def position(self) -> Array:
        """The number of the next call."""
        return self._first_number + self.n_calls

    def continued(self, position: Array) -> Keys:
        """Returns keys for the calls from `position` on, which may be traced."""
        keys = Keys(self._root, self._root_key, self)
        keys._first_number = position
        return keys

    def start_call(self, layer: Layer) -> None:
        self._running.setdefault(id(layer), self.n_calls)
        self.n_calls += 1

    def end_call(self, layer: Layer) -> None:
        self._running.pop(id(layer), None)

    def assign(self, layer: Layer, key: Key) -> None:
        """Makes `key` the layer's key until its current, or else its next, call ends."""
        self._running[id(layer)] = key

    def key_of(self, layer: Layer) -> Key:
        entry = self._running.get(id(layer))
        if entry is None:
            return layer._resting_rng() if self._outer is None else self._outer.key_of(layer)
        if not isinstance(entry, int):
            return entry
        key = self._root._resting_rng() if self._root_key is None else self._root_key
        # In JAX, `split(key)[n]` equals `fold_in(key, n)`. Stay clear of the root's own splits.
        is_root = entry == 0 and isinstance(self._first_number, int) and self._first_number == 0
        return key if is_root else random.fold_in(key, self._first_number + (2**30 + entry))


class InitProgress:
    """What one outermost `init` has done so far."""

    def __init__(self, keeps_weights: bool, output_signatures: SignatureMemo) -> None:
        self.keeps_weights, self.output_signatures = keeps_weights, output_signatures
        self.done: set[Slot] = set()
        # Moves one layer's new weights to their devices, so that the model is never whole on one.
        self.place: Callable[[Slot, Tree], Tree] | None = None


class Binding:
    """An overlay on slots, open inside a `with` block."""

    def __init__(self, layer: Layer, rng: Key | None = None) -> None:
        """Prepares a call of `layer`. Without `rng`, keys go on from the enclosing binding."""
        self.outer = outer = current_binding()
        self.values: dict[Slot, Tree] = {}
        self.changed_state: set[Slot] = set()
        self.trace = active().current_trace()
        # State that a transformation inside a layer's `forward` wrote, and that died with it.
        self.stranded_state: set[Slot] = set()
        # The weights that `pure_fn(use_cache=True)` was last given, and under which trace.
        self.cached_weights: dict[Slot, tuple[object, Tree]] = {}
        self.viewer: Viewer | None = outer.viewer if outer else None
        self.init: InitProgress | None = None
        # While a program is traced: the path of each layer, for the profiler.
        self.paths: dict[Slot, str] | None = outer.paths if outer else None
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

    def holder_of(self, slot: Slot) -> Binding | None:
        """Returns the innermost binding, from this one outwards, that overlays `slot`."""
        binding: Binding | None = self
        while binding is not None and slot not in binding.values:
            binding = binding.outer
        return binding

    def cached_for_this_trace(self, slots: Iterable[Slot]) -> dict[Slot, Tree]:
        """Returns the weights that earlier uses of shared layers were given, for their markers."""
        cached = self.outer.cached_weights if self.outer else {}
        return {s: cached[s][1] for s in slots if s in cached and cached[s][0] == self.trace}

    def take_state(self, changes: dict[Slot, Tree]) -> None:
        """Overlays new state, and notes that it is new."""
        self.values.update(changes)
        self.changed_state.update(changes)
        if changes and active().current_trace() != self.trace:
            self.stranded_state.update(slot for slot, value in changes.items() if is_traced(value))

    def pass_state_outwards(self) -> None:
        """Hands the state that changed to the enclosing binding, or else to the layers."""
        changes = {slot: self.values[slot] for slot in self.changed_state}
        if self.outer is not None:
            self.outer.take_state(changes)
            return
        refuse_traced_state(list(changes.values()))
        for slot, value in changes.items():
            slot.value = value


def read(slot: Slot) -> Tree:
    """Returns the slot's value as the open bindings see it."""
    binding = current_binding()
    holder = binding and binding.holder_of(slot)
    value = holder.values[slot] if holder else slot.value
    return read(slot.original) if isinstance(slot, ShadowSlot) and is_empty(value) else value


def write(values: dict[Slot, Tree]) -> None:
    """Writes to the innermost binding, or to the slots themselves if none is open."""
    if binding := current_binding():
        binding.values.update(values)
    else:
        for slot, value in values.items():
            slot.value = value


def write_state(values: dict[Slot, Tree]) -> None:
    """Like `write`, and notes what changed, because new state outlives the call."""
    binding = current_binding()
    if binding is None or binding.init is not None:
        write(values)
        return
    binding.stranded_state.difference_update(values)
    changes = {slot: value for slot, value in values.items() if not _is_same(value, read(slot))}
    if binding.signatures is None:
        refuse_traced_state([v for slot, v in changes.items() if not binding.holder_of(slot)])
    binding.take_state(changes)


def _is_same(tree: Tree, other: Tree) -> bool:
    """Tells whether two trees hold the very same arrays, in the same places."""
    ours, theirs = dict(leaves_with_positions(tree)), dict(leaves_with_positions(other))
    if not ours:
        return tree is other
    return ours.keys() == theirs.keys() and all(ours[place] is theirs[place] for place in ours)


def refuse_traced_state(values: list[Tree]) -> None:
    if is_traced(values):
        raise TracedStateError(
            "State computed under jit, grad or vmap cannot be stored on a layer. Call "
            "`model.pure_fn(x, weights, state, rng)`, which returns the new state. If another "
            "layer holds this one, it must list it in `self._sublayers`."
        )
