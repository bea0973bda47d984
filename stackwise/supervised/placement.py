"""Chooses a run's devices, and initialises its model on them."""

from collections.abc import Callable, Sequence

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.checkpoints.shards import require_orbax
from stackwise.distributed import meshes
from stackwise.distributed.layout import Layout, Sharding, n_rows
from stackwise.errors import LayerError
from stackwise.fastmath.collectives import lacks_batch_axis
from stackwise.fastmath.types import Key
from stackwise.supervised.heads import WithLoss, init_what_is_missing
from stackwise.supervised.tasks import TrainTask

_PARALLELISMS = ("auto", "global", "per_device")


def place_on_devices(
    model: Layer,
    tasks: Sequence[TrainTask],
    keys: Sequence[Key],
    n_devices: int | None,
    mesh: meshes.MeshOrSizes | None,
    sharding: Sharding,
    parallelism: str,
    say: Callable[[str], None],
) -> Layout:
    """Initialises what the model and the losses lack, with a key per task. See `Loop`."""
    if parallelism not in _PARALLELISMS:
        raise ValueError(f"parallelism must be one of {_PARALLELISMS}; got {parallelism!r}.")
    sizes = [n_rows(task.sample_batch) for task in tasks]
    requested = meshes.requested_mesh(n_devices, mesh)
    layout = Layout(model, requested or meshes.default_mesh(sizes), sharding)
    if layout.spans_processes and layout.has_rules:
        require_orbax()
    for size in sizes if fastmath.process_count() == 1 else ():  # Else it may be a share.
        layout.require_division(size)

    def initialised(layout: Layout) -> Layout:
        for task, key in zip(tasks, keys, strict=True):
            init_what_is_missing(WithLoss(model, task.loss_layer), task.sample_batch, key, layout)
        return layout

    reason = ", since no layer uses a collective" if parallelism == "auto" else ""
    try:
        layout = initialised(layout.per_device() if parallelism == "per_device" else layout)
    except LayerError as error:
        if not lacks_batch_axis(error):
            raise
        if parallelism == "global":
            error.add_note("  remedy:  collectives over 'batch' need parallelism='per_device'")
            raise
        layout, reason = initialised(layout.per_device()), f", since {error.path} uses a collective"
    kind = "per_device" if layout.is_per_device else "global"
    say(f"Using {layout}" + (f", with parallelism='{kind}'{reason}." if layout.mesh else "."))
    return layout
