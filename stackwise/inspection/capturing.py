"""Captures the outputs of a model's inner layers."""

import functools
from collections.abc import Callable

from stackwise.base import Layer
from stackwise.base.paths import Selector, require_layers
from stackwise.base.running import watching
from stackwise.fastmath.backends import active
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.types import Key, Tree


def capture(
    model: Layer, inputs: Tree, selector: Selector, *, rng: Key | None = None
) -> tuple[Tree, dict[str, Tree]]:
    """Runs the model, and returns its outputs and those of the selected layers, by path.

    A layer that runs several times, because it is shared or in a `Scan`, has a list of outputs. A
    layer that does not run is left out. The model's state stays as it was. `selector` is as for
    `find_layers`. It cannot be called under `jit`.

    >>> from stackwise import layers as tl
    >>> capture(tl.Serial(tl.Add(), tl.Multiply()), (1, 2, 10), "*Add")
    (30, {'Serial/0.Add': 3})
    """
    if is_traced(inputs):
        raise ValueError("capture cannot run under jit, grad or vmap. Call it on plain arrays.")
    paths = {layer.own_weights: path for path, layer in require_layers(model, selector).items()}
    seen: dict[str, list[Tree]] = {path: [] for path in paths.values()}

    def record(path: str | None, outputs: Tree) -> None:
        if path is None:
            return
        if is_traced(outputs):  # Inside a `Scan`, say, where the values exist only at run time.
            active().callback(seen[path].append, outputs)
        else:
            seen[path].append(outputs)

    def watcher(layer: Layer, layer_inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        return layer_inputs, functools.partial(record, paths.get(layer.own_weights))

    with watching(watcher):
        outputs, _ = model.pure_fn(inputs, model.weights, model.state, rng)
    active().wait_for_callbacks()
    return outputs, {path: xs if len(xs) > 1 else xs[0] for path, xs in seen.items() if xs}
