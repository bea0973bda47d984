"""The interface of a computation that has native code. It can be subclassed without loading JAX."""

from collections.abc import Callable, Sequence

from stackwise.fastmath.types import Array
from stackwise.shapes import ShapeDtype


class Operation:
    """One computation in two forms. `primitive.py` chooses between them.

    A subclass is a frozen dataclass of options. If it has `gradients`, they are those of its first
    result, and any other results are only for them.

    Attributes:
        plain: Maps the input arrays to the results, in JAX.
        native: Does so with native code.
        shapes: Maps them to the shapes and dtypes of the results.
        gradients: Maps `(is_wanted, *inputs, *saved, dy)` to the inputs' gradients, with native
            code. `is_wanted` has a flag for each input, and the gradient of any other is ignored.
    """

    plain: Callable[..., Sequence[Array]]
    native: Callable[..., Sequence[Array]]
    shapes: Callable[..., Sequence[ShapeDtype]]
    gradients: Callable[..., Sequence[Array]] | None = None

    def saved(self, *results: Array) -> Sequence[Array]:
        """Returns the results that `gradients` needs."""
        return results[1:]

    def results(self, *arrays: Array) -> Sequence[Array]:
        """Applies the operation."""
        from stackwise.fastmath.backends.jax.primitive import apply

        return apply(self, *arrays)

    def __call__(self, *arrays: Array) -> Array:
        return self.results(*arrays)[0]
