"""Writes a model as StableHLO, which runs without Stackwise."""

import os
from collections.abc import Sequence

import numpy as np

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.paths import position_limit
from stackwise.base.stack import as_items, as_stack
from stackwise.checkpoints.files import replacing
from stackwise.distributed import to_host
from stackwise.extras import require_extra
from stackwise.fastmath.backends.jax.lazy import jax
from stackwise.fastmath.settings import without_optimizations
from stackwise.fastmath.types import Tree
from stackwise.storage import as_path


def export(
    model: Layer,
    path: str | os.PathLike[str],
    input_signature: shapes.Signature = None,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "rocm", "tpu"),
    any_length: bool = False,
) -> None:
    """Writes the model in eval mode, with its weights, for any batch size. It needs `export`.

    JAX alone runs the file: `jax.export.deserialize(bytearray(content)).call(*inputs)`.

    Args:
        model: An initialised model.
        path: The file to write.
        input_signature: The inputs, whose first axis is the batch; by default those of `init`.
        platforms: Where it can run.
        any_length: Whether each input of integers `[batch, length]` may have any length, up to the
            model's `max_len`. For a longer one, JAX raises a `ValueError` about shapes.

    Raises:
        ValueError: If `any_length` is set, and the model needs to know a length.
    """
    require_extra("flatbuffers", "export")
    signature = model.init_signature if input_signature is None else input_signature
    if signature is None or not model.own_weights.is_initialised:
        raise ValueError("Exporting needs a model with weights, and its `input_signature`.")
    view = model.with_mode("eval")
    arrays = to_host((view.weights, view.state, view.rng))

    def forward(*inputs: Tree) -> Tree:
        weights, state, rng = fastmath.nested_map(fastmath.numpy.asarray, arrays)
        return view.pure_fn(as_stack(inputs), weights, state, rng)[0]

    inputs = as_items(shapes.signature(signature))[: model.n_in]
    symbolic = _with_symbols(inputs, any_length, position_limit(view))
    try:
        # Optimizations depend on the sizes, and on this machine's devices.
        with without_optimizations(), fastmath.use_backend("jax"):
            exported = jax.export.export(jax.jit(forward), platforms=platforms)(*symbolic)
    except Exception as error:  # A size that is a symbol can fail in any way.
        if not any_length:
            raise
        raise ValueError(
            f"The model cannot be exported for any length. {error}\nExport it without `any_length`."
        ) from error
    with replacing(as_path(path)) as partial:
        partial.write_bytes(exported.serialize())


def _with_symbols(inputs: Tree, any_length: bool, max_len: int | None) -> Tree:
    """Returns the inputs' shapes with a symbol for the batch, and perhaps one for each length."""

    def has_any_length(x: shapes.ShapeDtype) -> bool:
        return any_length and len(x.shape) == 2 and np.issubdtype(x.dtype, np.integer)

    n_lengths = sum(map(has_any_length, fastmath.tree_leaves(inputs)))
    names = [f"length{i + 1}" for i in range(n_lengths)]
    limits = [f"{name} <= {max_len}" for name in names if max_len is not None]
    batch, *lengths = jax.export.symbolic_shape(", ".join(["batch", *names]), constraints=limits)

    def with_symbols(x: shapes.ShapeDtype) -> Tree:
        sizes = [lengths.pop(0)] if has_any_length(x) else x.shape[1:]
        shape = (batch, *sizes) if x.shape else ()
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

    return fastmath.nested_map(with_symbols, inputs)
