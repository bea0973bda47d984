"""Chooses a run's devices, and initialises its model on them."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, get_args

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.checkpoints.shards import require_orbax
from stackwise.distributed import meshes
from stackwise.distributed.layout import Layout, Sharding, n_rows
from stackwise.errors import LayerError
from stackwise.fastmath.backends import active
from stackwise.fastmath.kernels import native
from stackwise.fastmath.types import Key
from stackwise.supervised.training.objectives import WithLoss, init_what_is_missing
from stackwise.supervised.training.tasks import TrainTask

Parallelism: TypeAlias = Literal["auto", "global", "per_device"]


def place_on_devices(
    model: Layer,
    tasks: Sequence[TrainTask],
    keys: Sequence[Key],
    n_devices: int | None,
    mesh: meshes.MeshOrSizes | None,
    sharding: Sharding,
    parallelism: Parallelism,
    say: Callable[[str], None],
    only_shapes: bool,
) -> Layout:
    """Initialises what the model and the losses lack, with a key per task. See `Loop`."""
    if parallelism not in (choices := get_args(Parallelism)):
        raise ValueError(f"parallelism must be one of {choices}; got {parallelism!r}.")
    sizes = [n_rows(task.sample_batch) for task in tasks]
    requested = meshes.requested_mesh(n_devices, mesh)
    chosen = requested or meshes.default_mesh(sizes)
    layout = Layout(model, chosen, sharding, allows_uneven_batches=requested is None)
    if layout.spans_processes and layout.has_rules:
        require_orbax()
    if fastmath.process_count() == 1:  # Otherwise a batch may be one process's share.
        for size in sizes:
            layout.require_division(size)

    def initialised(layout: Layout) -> Layout:
        for task, key in zip(tasks, keys, strict=True):
            joined = WithLoss(model, task.loss_layer)
            init_what_is_missing(joined, task.sample_batch, key, layout, only_shapes)
        return layout

    reason = ", since no layer uses a collective" if parallelism == "auto" else ""
    try:
        layout = initialised(layout.per_device() if parallelism == "per_device" else layout)
    except LayerError as error:
        if not layout.lacks_per_device_mode(error):
            raise
        if parallelism == "global":
            error.add_note("  remedy:  collectives over 'batch' need parallelism='per_device'")
            raise
        layout, reason = initialised(layout.per_device()), f", since {error.path} uses a collective"
    kind = "per_device" if layout.is_per_device else "global"
    if layout.mesh:
        say(f"Using {layout}, with parallelism='{kind}'{reason}.")
    elif fastmath.is_backend("jax") and active().default_device() == "cpu":
        say(f"Using {layout}, with {native.describe()}.")
    else:
        say(f"Using {layout}.")
    return layout
