"""Makes one batch for all devices from what each process has read.

If all processes read the same batches, each keeps the rows of its own devices. If they read
different batches, each one's is its share, and the shares are joined in the order of the processes.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from stackwise import fastmath, shapes
from stackwise.checkpoints.packing import pack, unpack
from stackwise.distributed import processes
from stackwise.distributed.layout import Layout, map_rows, n_rows
from stackwise.fastmath.backends.jax.lazy import jax
from stackwise.fastmath.collectives import BATCH
from stackwise.fastmath.host import copied_from_numpy
from stackwise.fastmath.types import Array, Tree


class TrainingFeed:
    """Copies one task's training batches, and gives each device its rows.

    The first batch decides whether the processes read shares, and `say` reports that.
    """

    def __init__(self, layout: Layout, say: Callable[[str], None]) -> None:
        self._layout, self._say = layout, say
        self._requires_even_batches = layout.is_per_device or not layout.allows_uneven_batches
        # None until the first batch shows whether the processes read different batches.
        self._has_shares: bool | None = None if layout.spans_processes else False
        self._has_warned = False

    def __call__(self, batch: Tree) -> Tree:
        layout, batch = self._layout, copied_from_numpy(batch)
        if layout.mesh is None:
            return batch
        size = n_rows(batch)
        if self._has_shares is None:
            self._has_shares = not _is_the_same_everywhere(batch)
            self._say(
                f"Each process reads its own {size} rows of a batch."
                if self._has_shares
                else f"All processes read the same batches, and divide their {size} rows."
            )
        if self._has_shares:
            return self._join_shares(batch)
        if self._requires_even_batches:
            layout.require_division(size)
        elif not layout.divides(batch) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A batch of {size} does not divide among the {layout.n_batch_parts} devices, so "
                "some are partly idle. The results are the same.",
                stacklevel=2,
            )
        return layout.placed_batch(batch)

    def _join_shares(self, share: Tree) -> Tree:
        layout, mesh, n_processes = self._layout, self._layout.mesh, fastmath.process_count()
        assert mesh is not None
        if not processes.all_agree(shapes.signature(share)):
            raise _unequal_shares(share)
        # Devices that differ only along other axes than 'batch' need the same rows. If such devices
        # lie in several processes, the rows are divided along all axes, and exchanged later.
        devices_by_part = np.moveaxis(mesh.devices, mesh.axis_names.index(BATCH), 0)
        if all(len({d.process_index for d in np.ravel(part)}) == 1 for part in devices_by_part):
            sharding, n_parts = layout.sharding(BATCH), len(devices_by_part)
        else:
            sharding, n_parts = layout.sharding(mesh.axis_names), mesh.size
        size = n_rows(share) * n_processes
        if size % n_parts:
            raise ValueError(
                f"A batch of {size}, from {n_processes} processes, does not divide among {n_parts} "
                f"devices. Make the batch size a multiple of {n_parts}."
            )

        def joined(x: Array) -> Array:
            return jax.make_array_from_process_local_data(sharding, np.asarray(x))

        return map_rows(joined, share, layout.replicated)


def evaluation_batches(batches: Iterator[Tree], layout: Layout) -> Iterator[Tree]:
    """Yields the batches, placed on the devices. No example is dropped, whatever their sizes."""
    if layout.spans_processes:
        batches = _from_all_processes(batches)
    for batch in batches:
        n_even_rows = n_rows(batch) // layout.n_batch_parts * layout.n_batch_parts
        parts = [batch]
        if layout.is_per_device and 0 < n_even_rows < n_rows(batch):
            # The leftover rows form a batch of their own, of which every device gets a copy.
            parts = [_rows(batch, slice(n_even_rows)), _rows(batch, slice(n_even_rows, None))]
        for part in parts:
            yield layout.placed_batch(copied_from_numpy(part))


def _rows(batch: Tree, rows: slice) -> Tree:
    return map_rows(lambda x: x[rows], batch)


def _from_all_processes(batches: Iterator[Tree]) -> Iterator[Tree]:
    """Yields the batches of all processes, in each process, and a batch that all have only once.

    They cannot be joined as in training, because they may differ in size and in number.
    """
    for batch in itertools.chain(batches, itertools.repeat(None)):  # None: this process is done.
        if not _is_the_same_everywhere(batch):
            messages = processes.gather(pack(fastmath.nested_map(np.asarray, batch)))
            yield from (share for share in map(unpack, messages) if share is not None)
        elif batch is None:
            return
        else:
            yield batch


def _is_the_same_everywhere(batch: Tree) -> bool:
    leaves = fastmath.tree_leaves(batch)
    local = [x for x in leaves if getattr(x, "is_fully_addressable", True)]
    return processes.all_agree([np.shape(x) for x in leaves], local)


def _unequal_shares(share: Tree) -> ValueError:
    return ValueError(
        f"The processes have read batches of different shapes; this one has "
        f"{shapes.describe(share)}. Pad to fixed lengths, or give every process the same stream."
    )
