"""A loop whose length depends on the values that it computes."""

from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Function, Tree


def while_loop(goes_on: Function, body: Function, init: Tree) -> Tree:
    """Runs `value = body(value)` for as long as `goes_on(value)`. It has no gradient.

    XLA updates the value's arrays in place here, but copies them around a `cond` in a `fori_loop`.

    >>> int(while_loop(lambda x: x < 100, lambda x: 2 * x, 3))
    192
    """
    return active().while_loop(goes_on, body, init)
