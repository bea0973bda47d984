"""Layers that pass their inputs on unchanged, and print or record something about them."""

from functools import partial

from stackwise import shapes
from stackwise.base import Layer, PureLayer
from stackwise.base.stack import as_items
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Tree


@configurable("trax.layers")
def PrintShape(n_in: int = 1, msg: str = "") -> PureLayer:
    """Prints the shapes of the top `n_in` items; under `jit`, only when it compiles."""
    return PureLayer(partial(print_shapes, msg), n_in, n_in, f"PrintShape_{n_in}", traits=STOCK)


def print_shapes(message: str, xs: Tree) -> Tree:
    """Prints the shapes of `xs`, and returns it."""
    described = ", ".join(f"{x.shape}[{x.dtype}]" for x in as_items(xs))
    print(f"PrintShape: {message}: [{described}]")
    return xs


@configurable("trax.layers")
class SummaryScalar(Layer):
    """Keeps `aggregation_fun(x)`, by default the mean, in its state as `summary_<name>`.

    `Loop` reports it with the training metrics.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, name: str, aggregation_fun: Function | None = None) -> None:
        super().__init__(name=f"summary_{name}")
        self._aggregate = aggregation_fun

    def forward(self, x: Array) -> Array:
        aggregate = self._aggregate or np.mean
        self.state = {self.name: np.asarray(aggregate(x)).astype(np.float32)}
        return x

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = {self.name: np.zeros((), np.float32)}


@configurable("trax.layers")
class SummaryImage(Layer):
    """Keeps the first `num_summaries` examples in its state, as `summary_<name>0` and so on.

    The `n_in` inputs are placed one above the other, along axis -2, and then pass through
    `recover_fn` if there is one.
    """

    traits = STOCK

    def __init__(
        self, name: str, n_in: int, num_summaries: int = 5, recover_fn: Function | None = None
    ) -> None:
        super().__init__(n_in, n_in, f"summary_{name}")
        self._n_images, self._recover = num_summaries, recover_fn

    def forward(self, xs: Tree) -> Tree:
        images = np.concatenate(as_items(xs), axis=-2)[: self._n_images]
        images = images if self._recover is None else self._recover(images)
        self.state = {f"{self.name}{i}": image for i, image in enumerate(images)}
        return xs

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self.state = {self.name: np.zeros((), np.float32)}
