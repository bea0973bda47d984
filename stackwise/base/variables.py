"""`Variable`, the holder of one layer's own weights or own state."""

from collections.abc import Callable
from typing import Any, TypeAlias

from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Array, Tree

Position: TypeAlias = tuple[Any, ...]  # The indices and keys that lead to an array in a tree.
ArrayId: TypeAlias = tuple["Variable", Position]
Frozen: TypeAlias = bool | frozenset[Position]  # All of a variable, none of it, or some arrays.


def arrays_in(tree: Tree) -> dict[Position, Array]:
    """Returns a tree's arrays by their positions, in flat order."""
    return {position: x for position, x in leaves_with_positions(tree) if x is not None}


class Variable:
    """The weights or the state of one layer, without those of its sublayers.

    Two uses of a layer have the same variables; that is all that sharing means. Inside a call, use
    `binding.read` and `binding.write` instead of `value`.
    """

    is_frozen = False  # As a whole.
    _frozen_positions: frozenset[Position] = frozenset()
    # Counts the calls of `set_frozen` on all variables, so that a trainer notices one cheaply.
    n_freezes = 0

    def __init__(self, value: Tree = (), is_initialised: bool = False) -> None:
        self._value = value
        self._fetch: Callable[[], None] | None = None
        self.is_initialised = is_initialised

    @property
    def value(self) -> Tree:
        self.sync()
        return self._value

    @value.setter
    def value(self, value: Tree) -> None:
        self.sync()
        self._value = value

    @property
    def frozen(self) -> Frozen:
        """What training leaves as it is."""
        return self._frozen_positions or self.is_frozen

    def is_frozen_at(self, position: Position) -> bool:
        """Tells whether training leaves one array as it is."""
        return self.is_frozen or position in self._frozen_positions

    def set_frozen(self, frozen: Frozen) -> None:
        """Says what training leaves as it is, from its next step on."""
        self.sync()
        self._frozen_positions = frozen if isinstance(frozen, frozenset) else frozenset()
        self.is_frozen = bool(frozen) and not self._frozen_positions
        Variable.n_freezes += 1

    def set_frozen_at(self, position: Position, is_frozen: bool) -> None:
        """Freezes or unfreezes one array, and leaves the others as they are."""
        flags = {at: self.is_frozen_at(at) for at in arrays_in(self.value)} | {position: is_frozen}
        self.set_frozen(all(flags.values()) or frozenset(at for at in flags if flags[at]))

    def copy_holding(self, value: Tree) -> "Variable":
        """Returns a new variable for `value`, which is initialised and frozen as this one is."""
        copy = Variable(value, self.is_initialised)
        copy.is_frozen, copy._frozen_positions = self.is_frozen, self._frozen_positions
        return copy

    # Between steps, a trainer keeps the value in the form that its compiled step takes.

    def check_out(self, fetch: Callable[[], None]) -> None:
        """Hands the value to a trainer. The next use calls `fetch`, which must `check_in`."""
        self._fetch, self._value = fetch, ()

    def check_in(self, value: Tree) -> None:
        """Takes the value back from a trainer."""
        self._value, self._fetch = value, None

    def sync(self) -> None:
        """If a trainer has the value, makes it take its queued steps and check the value in."""
        if fetch := self._fetch:
            fetch()

    def __getstate__(self) -> dict[str, Any]:
        self.sync()
        return vars(self)


class ShadowVariable(Variable):
    """A predict view's own state, which shows the original's for as long as it is empty.

    So running statistics are shared with the original, and caches are not.
    """

    def __init__(self, original: Variable) -> None:
        super().__init__((), original.is_initialised)
        self.original = original
