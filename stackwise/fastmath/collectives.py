"""Operations along a named axis, which is bound by `pmap`, `shard_map` or `vmap`.

Each takes a tree of arrays. `axis_index_groups`, such as `[[0, 1], [2, 3]]`, makes it act within
each group alone. Training binds the axis 'batch' with `parallelism='per_device'`.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Literal, TypeAlias

from stackwise.fastmath.backends import active
from stackwise.fastmath.transforms import abstract_eval
from stackwise.fastmath.types import Array, Function, Key, Tree

BATCH = "batch"
COPIED_BATCH = "copied_batch"  # An axis that is bound while every device has all the rows.
Groups: TypeAlias = Sequence[Sequence[int]] | None


def psum(x: Tree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Tree:
    """Gives every device the sum of their `x`."""
    return active().collective("psum", x, axis_name, axis_index_groups=axis_index_groups)


def pmean(x: Tree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Tree:
    """Gives every device the mean of their `x`."""
    return active().collective("pmean", x, axis_name, axis_index_groups=axis_index_groups)


def pmax(x: Tree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Tree:
    """Gives every device the elementwise maximum of their `x`. It has no gradient."""
    return active().collective("pmax", x, axis_name, axis_index_groups=axis_index_groups)


def all_gather(
    x: Tree,
    axis_name: Hashable,
    *,
    axis_index_groups: Groups = None,
    axis: int = 0,
    tiled: bool = False,
) -> Tree:
    """Gives every device all their `x`, stacked along `axis`, or with `tiled` joined along it."""
    return active().collective(
        "all_gather", x, axis_name, axis_index_groups=axis_index_groups, axis=axis, tiled=tiled
    )


def all_to_all(
    x: Tree,
    axis_name: Hashable,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Tree:
    """Sends device `i` slice `i` along `split_axis`; stacks what arrives along `concat_axis`.

    With `tiled`, it sends the `i`-th of equal parts instead, and joins what arrives.
    """
    options = {"axis_index_groups": axis_index_groups, "tiled": tiled}
    return active().collective("all_to_all", x, axis_name, split_axis, concat_axis, **options)


def pswapaxes(x: Tree, axis_name: Hashable, axis: int, *, axis_index_groups: Groups = None) -> Tree:
    """Swaps the axis of devices with `axis`, which must have one entry per device."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def axis_index(axis_name: Hashable, *, axis_index_groups: Groups = None) -> Array:
    """Returns this device's position along the axis, or in its group if there are groups."""
    index = active().collective("axis_index", axis_name)
    if axis_index_groups is None:
        return index
    positions = {device: i for group in axis_index_groups for i, device in enumerate(group)}
    if sorted(positions) != list(range(psum(1, axis_name))):
        raise ValueError(f"The groups must cover the axis exactly; got {axis_index_groups}.")
    return active().numpy.asarray([positions[device] for device in sorted(positions)])[index]


def global_device_count() -> int:
    """Returns the number of devices in all processes."""
    return active().device_count(local=False)


def local_device_count() -> int:
    """Returns the number of devices in this process."""
    return active().device_count(local=True)


def process_count() -> int:
    """Returns the number of processes that train together."""
    return active().process_count()


def process_index() -> int:
    """Returns this process's number among them, from 0."""
    return active().process_index()


# These four let a layer work on the whole batch when each device has only its own rows. Where the
# arrays are whole already, they change nothing.


def _rows_are_divided() -> bool:
    return active().axis_is_bound(BATCH) and not active().axis_is_bound(COPIED_BATCH)


def same_on_all_devices(key: Key) -> Key:
    """Turns this device's key into one that all devices share."""
    return psum(key, BATCH) if active().axis_is_bound(BATCH) else key


def summed_over_devices(x: Array) -> Array:
    """Turns a sum over this device's rows into that over the whole batch."""
    return psum(x, BATCH) if _rows_are_divided() else x


def rows_of_all_devices(x: Array) -> Array:
    """Turns this device's rows into the whole batch."""
    return all_gather(x, BATCH, tiled=True) if _rows_are_divided() else x


def first_own_row(n_rows: int) -> Array:
    """Returns where this device's `n_rows` begin in the whole batch."""
    return n_rows * axis_index(BATCH) if _rows_are_divided() else 0


def lacks_batch_axis(error: BaseException | None) -> bool:
    """Tells whether an error comes from a collective over 'batch' where that is not bound."""
    while error is not None and not isinstance(error, NameError):
        error = error.__cause__
    # JAX raises a plain NameError, and names the axis only in its text. A check in this module's
    # functions would not do, since a user's layer may call `jax.lax.psum` itself.
    return f"unbound axis name: {BATCH}" in str(error)


# The size of the axis 'batch' while shapes are inferred; None if the axis will not be bound.
_batch_axis_size: ContextVar[int | Literal["unknown"] | None] = ContextVar(
    "batch_axis_size", default="unknown"
)


@contextlib.contextmanager
def assuming_batch_axis(size: int | None) -> Iterator[None]:
    """Tells `shapes_on_a_device` the size of the axis 'batch'; None leaves it unbound."""
    token = _batch_axis_size.set(size)
    try:
        yield
    finally:
        _batch_axis_size.reset(token)


def shapes_on_a_device(f: Function, signature: Tree) -> Tree:
    """Like `abstract_eval(f)(signature)`, but lets `f` use collectives over the axis 'batch'.

    The axis has the size that `assuming_batch_axis` gives. Outside such a block, it is bound, with
    size 1, only if `f` fails without it.
    """
    size = _batch_axis_size.get()
    if size is None or active().axis_is_bound(BATCH):
        return abstract_eval(f)(signature)
    if size == "unknown":
        try:
            return abstract_eval(f)(signature)
        except Exception as error:
            if not lacks_batch_axis(error):
                raise
        size = 1
    return active().abstract_eval_on_axis(f, signature, BATCH, size)
