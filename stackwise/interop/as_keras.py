"""Wraps a layer for Keras 3. Importing this file imports Keras."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.initialising import init_missing
from stackwise.base.modes import mode_of
from stackwise.base.paths import walk
from stackwise.base.stack import as_stack
from stackwise.errors import LayerError
from stackwise.extras import import_extra
from stackwise.fastmath.transforms import is_traced
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.optimizers.arrays import WeightArrays

if TYPE_CHECKING:
    import keras
else:
    keras = import_extra("keras", "keras")

__all__ = ["AsKeras"]

# Keras's backend: the one of fastmath that works on its tensors.
_BACKENDS = {"jax": "jax", "tensorflow": "tensorflow-numpy"}


class AsKeras(keras.layers.Layer):  # type: ignore[misc]
    """A Keras layer that runs a layer of Stackwise, on Keras's JAX or TensorFlow backend.

    When Keras builds it, it copies the layer's weights, in flat order, into trainable variables
    (frozen ones into untrainable ones), and its state and a random key into untrainable variables.
    Training changes only those copies. With `training=False`, as in Keras's `predict` and
    `evaluate`, a layer in train mode runs in eval mode. So it does with no `training` in compiled
    code, as in `export`; but a plain call keeps the layer's own mode, as it does in Trax.

    Args:
        trax_layer: The layer. What has no weights yet is initialised from the inputs' shapes.
        batch_size: Stands in for a first axis of unknown length. A layer that calls TensorFlow
            itself needs it, since inputs of unknown shape run through JAX.
        initializer_rng: The key for the initial weights; by default that of seed 0.
        rng: The key of the first call; by default that of seed 0.
        rng_updater: Maps each call's key to the next one's; by default by a split.
        dtype: The dtype of the inputs, as for any Keras layer. Integer inputs keep theirs.
        **options: Those of Keras's `Layer`, such as `name`.
    """

    def __init__(
        self,
        trax_layer: Layer,
        batch_size: int | None = None,
        initializer_rng: Key | None = None,
        rng: Key | None = None,
        rng_updater: Callable[[Key], Key] | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(dtype=dtype, **options)
        if keras.backend.backend() not in _BACKENDS:
            raise NotImplementedError(
                f"AsKeras cannot run on Keras's {keras.backend.backend()} backend. Set the "
                "environment variable KERAS_BACKEND to jax or tensorflow."
            )
        self._layer, self._batch_size = trax_layer, batch_size
        self._initializer_rng, self._first_rng = _key_or_0(initializer_rng), _key_or_0(rng)
        self._rng_updater = rng_updater or _next_key
        self._input_dtypes: list[str] = []

    def __call__(self, inputs: Tree, *args: Any, **kwargs: Any) -> Tree:
        if not self.built:  # Keras tells `build` only the shapes.
            leaves = keras.tree.flatten(inputs)
            self._input_dtypes = [_dtype_of(x) for x in leaves]
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Tree) -> None:
        """Initialises what has no weights yet, and makes the variables."""
        layer, input_shapes = self._layer, _listed(input_shape)
        dtypes = self._input_dtypes or [self.dtype] * len(input_shapes)
        signature = as_stack(tuple(map(self._stand_in, input_shapes, dtypes)))
        with fastmath.use_backend("numpy"):  # Keras may be tracing, on either of the others.
            init_missing(layer, signature, self._initializer_rng)
        weights, are_frozen = fastmath.tree_leaves(layer.weights), WeightArrays(layer).are_frozen()
        self._weights = [
            self._variable(w, trainable=not is_frozen)
            for w, is_frozen in zip(weights, are_frozen, strict=True)
        ]
        self._state = [self._variable(x) for x in fastmath.tree_leaves(layer.state)]
        self._rng = self._variable(self._first_rng)

    def call(self, inputs: Tree, training: bool | None = None) -> Tree:
        """Runs the layer, and stores its new state and the next key."""
        layer = self._layer
        if training is None:  # Keras's `export` passes none, and must not keep the dropout.
            training = not _is_being_compiled(inputs)
        if not training and _is_in_train_mode(layer):
            layer = layer.with_mode("eval")
        inputs = fastmath.nested_map(self._with_batch_size, inputs)
        variables = [*self._weights, *self._state, self._rng]
        arrays = [*fastmath.tree_leaves(inputs), *(x.value for x in variables)]
        run = functools.partial(_run, layer, inputs, self._rng_updater)
        if any(None in x.shape for x in fastmath.tree_leaves(inputs)):
            outputs, new_values = _with_unknown_sizes(functools.partial(run, "jax"), arrays)
        else:
            outputs, new_values = run(_BACKENDS[keras.backend.backend()], *arrays)
        for variable, value in zip([*self._state, self._rng], new_values, strict=True):
            variable.assign(value)
        return outputs

    def get_config(self) -> NoReturn:
        """Is not supported, since a tree of layers may hold any function."""
        raise NotImplementedError(
            "A model with AsKeras cannot be saved as `.keras`. Use `save_weights`, or "
            "`ModelCheckpoint(save_weights_only=True)`, and build the model again to load them."
        )

    def compute_output_spec(self, inputs: Tree, training: bool | None = None) -> Tree:
        """Returns symbolic outputs. An axis that changes with the unknown ones is unknown too."""

        def outputs_with(unknown: int) -> Tree:
            signature = fastmath.nested_map(
                lambda x: self._stand_in(x.shape, _dtype_of(x), unknown), inputs
            )
            with fastmath.use_backend("jax"):
                return self._layer.output_signature(signature)

        def symbolic(one: shapes.ShapeDtype, other: shapes.ShapeDtype) -> Tree:
            shape = [a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)]
            return keras.KerasTensor(shape, one.dtype.name)

        return fastmath.nested_map_multiarg(symbolic, outputs_with(2), outputs_with(4))

    def _stand_in(self, shape: Sequence[int | None], dtype: str, unknown: int = 1) -> Tree:
        """Returns a signature with numbers in place of the axes of unknown length."""
        sizes = [unknown if size is None else size for size in shape]
        if shape and shape[0] is None and self._batch_size:
            sizes[0] = self._batch_size
        return shapes.ShapeDtype(tuple(sizes), np.dtype(dtype.replace("64", "32")))

    def _with_batch_size(self, x: Tree) -> Tree:
        if self._batch_size and len(x.shape) and x.shape[0] is None:  # Only in TensorFlow's graphs.
            return import_extra("tensorflow", "tensorflow").ensure_shape(
                x, (self._batch_size, *x.shape[1:])
            )
        return x

    def _variable(self, value: Tree, trainable: bool = False) -> Any:
        array = np.asarray(value)
        array = array.astype(array.dtype.name.replace("64", "32"))
        return self.add_weight(
            array.shape, array, array.dtype.name, trainable=trainable, autocast=False
        )


def _key_or_0(key: Key | None) -> Key:
    with fastmath.use_backend("numpy"):
        return fastmath.random.get_prng(0) if key is None else np.asarray(key)


def _next_key(key: Key) -> Key:
    return fastmath.random.split(key, 1)[0]


def _listed(input_shape: Tree) -> list[Sequence[int | None]]:
    """Returns a list of shapes, given one shape or several."""
    are_several = bool(input_shape) and isinstance(input_shape[0], (tuple, list))
    return list(input_shape) if are_several else [input_shape]


def _is_in_train_mode(layer: Layer) -> bool:
    return any(mode_of(place.layer) == "train" for place in walk(layer))


def _dtype_of(x: Tree) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def _run(
    layer: Layer, like: Tree, next_key: Callable[[Key], Key], backend: str, *arrays: Array
) -> tuple[Tree, list[Array]]:
    """Maps the flat inputs, weights, state and key to the outputs, and the new state and key."""
    with fastmath.use_backend(backend):
        leaves = [fastmath.numpy.asarray(x) for x in arrays]
        nesting = (like, layer.weights, layer.state)
        (inputs, weights, state), (rng,) = fastmath.tree_unflatten(leaves, nesting, [None])
        try:
            outputs, state = layer.pure_fn(inputs, weights, state, rng)
        except LayerError as error:
            error.args = (error.message,)  # Keras shows only this.
            raise
        return outputs, fastmath.tree_leaves((state, next_key(rng)))


def _with_unknown_sizes(run: Callable[..., Tree], arrays: list[Array]) -> Tree:
    """Calls `run` in a graph of TensorFlow's through JAX, whose shapes can have named unknowns."""
    from jax.experimental import jax2tf

    def sizes_of(index: int, x: Array) -> str:
        names = ["batch", *(f"size_{index}_{axis}" for axis in range(1, len(x.shape)))]
        return ", ".join(
            name if size is None else "_" for name, size in zip(names, x.shape, strict=False)
        )

    sizes = [sizes_of(i, x) for i, x in enumerate(arrays)]
    return jax2tf.convert(run, polymorphic_shapes=sizes)(*arrays)


def _is_being_compiled(inputs: Tree) -> bool:
    with fastmath.use_backend(_BACKENDS[keras.backend.backend()]):
        return is_traced(inputs)
