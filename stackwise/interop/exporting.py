"""Writes a model as StableHLO, which runs without Stackwise."""

import os
from collections.abc import Sequence

from stackwise import fastmath, shapes
from stackwise.base import Layer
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
) -> None:
    """Writes the model in eval mode, with its weights, for any batch size. It needs `export`.

    JAX alone runs the file: `jax.export.deserialize(bytearray(content)).call(*inputs)`.

    Args:
        model: An initialised model.
        path: The file to write.
        input_signature: The inputs, whose first axis is the batch; by default those of `init`.
        platforms: Where it can run.
    """
    require_extra("flatbuffers", "export")
    signature = model.init_signature if input_signature is None else input_signature
    if signature is None or not model.own_weights.is_initialised:
        raise ValueError("Exporting needs a model with weights, and its `input_signature`.")
    view = model.with_mode("eval")
    arrays = to_host((view.weights, view.state, view.rng))
    (batch,) = jax.export.symbolic_shape("batch")

    def for_any_batch(x: shapes.ShapeDtype) -> Tree:
        shape = (batch, *x.shape[1:]) if x.shape else ()
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

    def forward(*inputs: Tree) -> Tree:
        weights, state, rng = fastmath.nested_map(fastmath.numpy.asarray, arrays)
        return view.pure_fn(as_stack(inputs), weights, state, rng)[0]

    inputs = fastmath.nested_map(for_any_batch, as_items(shapes.signature(signature))[: model.n_in])
    # Optimizations depend on the sizes, and on this machine's devices.
    with without_optimizations(), fastmath.use_backend("jax"):
        exported = jax.export.export(jax.jit(forward), platforms=platforms)(*inputs)
    with replacing(as_path(path)) as partial:
        partial.write_bytes(exported.serialize())
