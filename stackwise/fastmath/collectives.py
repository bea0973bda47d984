"""Operations across the devices, or the `vmap`, that bind a named axis.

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
    """Returns this device's position along the axis, or else in its group."""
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


def same_on_all_devices(key: Key) -> Key:
    """Returns a key on which all devices agree, if they bind the axis 'batch'; else `key`."""
    return psum(key, BATCH) if active().axis_is_bound(BATCH) else key


# Stock layers use these three. Where the axis is not bound, arrays are whole, and they do nothing.


def summed_over_devices(x: Array) -> Array:
    """Turns a sum over this device's rows into that over the whole batch."""
    return psum(x, BATCH) if active().axis_is_bound(BATCH) else x


def rows_of_all_devices(x: Array) -> Array:
    """Turns this device's rows into the whole batch."""
    return all_gather(x, BATCH, tiled=True) if active().axis_is_bound(BATCH) else x


def first_own_row(n_rows: int) -> Array:
    """Returns where this device's `n_rows` begin in the whole batch."""
    return n_rows * axis_index(BATCH) if active().axis_is_bound(BATCH) else 0


def lacks_batch_axis(error: BaseException | None) -> bool:
    """Tells whether an error comes from a collective over 'batch' where that is not bound."""
    while error is not None and not isinstance(error, NameError):
        error = error.__cause__
    return f"unbound axis name: {BATCH}" in str(error)


_assumed_size: ContextVar[int | Literal["one if needed"] | None] = ContextVar(
    "assumed_size", default="one if needed"
)


@contextlib.contextmanager
def assuming_batch_axis(size: int | None) -> Iterator[None]:
    """Tells `shapes_on_a_device` the size of the axis 'batch'; None leaves it unbound."""
    token = _assumed_size.set(size)
    try:
        yield
    finally:
        _assumed_size.reset(token)


def shapes_on_a_device(f: Function, signature: Tree) -> Tree:
    """Is `abstract_eval(f)(signature)`, for a function that may use collectives over 'batch'."""
    size = _assumed_size.get()
    if not isinstance(size, int) or active().axis_is_bound(BATCH):
        try:
            return abstract_eval(f)(signature)
        except Exception as error:
            if size is None or not lacks_batch_axis(error):
                raise
        size = 1
    return active().abstract_eval_on_axis(f, signature, BATCH, size)
