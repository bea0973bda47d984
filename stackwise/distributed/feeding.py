"""Makes one batch for all devices from what each process has read.

Processes that read the same batches each keep their own rows. Processes that read different ones
each have a share, and the shares are joined in the order of the processes.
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
    """Copies one task's batches, and gives each device its rows."""

    def __init__(self, layout: Layout, say: Callable[[str], None]) -> None:
        self._layout, self._say = layout, say
        self._is_strict = layout.is_per_device or not layout.allows_uneven_batches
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
            return self._joined(batch)
        if self._is_strict:
            layout.require_division(size)
        elif not layout.divides(batch) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A batch of {size} does not divide among the {layout.n_batch_parts} devices, so "
                "some are partly idle. The results are the same.",
                stacklevel=2,
            )
        return layout.placed_batch(batch)

    def _joined(self, share: Tree) -> Tree:
        layout, mesh, n_processes = self._layout, self._layout.mesh, fastmath.process_count()
        assert mesh is not None
        if not processes.all_agree(shapes.signature(share)):
            raise _unequal_shares(share)
        # Along another axis than 'batch', a device may need rows that another process has read.
        by_part = np.moveaxis(mesh.devices, mesh.axis_names.index(BATCH), 0)
        are_local = all(len({d.process_index for d in np.ravel(part)}) == 1 for part in by_part)
        sharding = layout.sharding(BATCH if are_local else mesh.axis_names)
        size, n_parts = n_rows(share) * n_processes, len(by_part) if are_local else mesh.size
        if size % n_parts:
            raise ValueError(
                f"A batch of {size}, from {n_processes} processes, does not divide among {n_parts} "
                f"devices. Make the batch size a multiple of {n_parts}."
            )

        def joined(x: Array) -> Array:
            return jax.make_array_from_process_local_data(sharding, np.asarray(x))

        return map_rows(joined, share, layout.replicated)


def evaluation_batches(batches: Iterator[Tree], layout: Layout) -> Iterator[Tree]:
    """Yields the batches laid out. Each example is in one of them, whatever their sizes."""
    for batch in _from_all_processes(batches) if layout.spans_processes else batches:
        end = n_rows(batch) // layout.n_batch_parts * layout.n_batch_parts
        # Per device, the last few rows go separately, with a copy on each.
        must_split = layout.is_per_device and 0 < end < n_rows(batch)
        parts = (
            [_rows(batch, slice(end)), _rows(batch, slice(end, None))] if must_split else [batch]
        )
        yield from (layout.placed_batch(copied_from_numpy(part)) for part in parts)


def _rows(batch: Tree, rows: slice) -> Tree:
    return map_rows(lambda x: x[rows], batch)


def _from_all_processes(batches: Iterator[Tree]) -> Iterator[Tree]:
    """Shares may differ in their sizes and their number here, so each process gets them all."""
    for batch in itertools.chain(batches, itertools.repeat(None)):
        if not _is_the_same_everywhere(batch):
            messages = processes.gather(pack(fastmath.nested_map(np.asarray, batch)))
            yield from (share for share in map(unpack, messages) if share is not None)
        elif batch is None:
            return
        else:
            yield batch


def _is_the_same_everywhere(batch: Tree) -> bool:
    leaves = fastmath.tree_leaves(batch)
    own = [x for x in leaves if getattr(x, "is_fully_addressable", True)]
    return processes.all_agree([np.shape(x) for x in leaves], own)


def _unequal_shares(share: Tree) -> ValueError:
    return ValueError(
        f"The processes have read batches of different shapes; this one has "
        f"{shapes.describe(share)}. Pad to fixed lengths, or give every process the same stream."
    )
