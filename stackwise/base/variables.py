"""`Variable`, the holder of one layer's own weights or own state."""

from collections.abc import Callable
from typing import Any

from stackwise.fastmath.types import Tree


class Variable:
    """The weights or the state of one layer, without those of its sublayers.

    Two uses of a layer have the same variables; that is all that sharing means. Inside a call, use
    `binding.read` and `binding.write` instead of `value`.
    """

    is_frozen = False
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

    def set_frozen(self, is_frozen: bool) -> None:
        """Says whether training leaves the value as it is, from its next step on."""
        self.sync()
        self.is_frozen = is_frozen
        Variable.n_freezes += 1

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
