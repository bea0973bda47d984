"""`batcher`: from streams of examples to `Inputs`, with batch sizes chosen by length."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import gin
import numpy as np

from stackwise.config import configurable
from stackwise.data.inputs import Inputs
from stackwise.data.stages.batching import batch, bucket_by_length
from stackwise.data.stages.editing import add_loss_weights
from stackwise.data.stages.pipelines import shuffle
from stackwise.data.streams.positions import Example, Stream

Buckets: TypeAlias = tuple[Sequence[int], Sequence[int]]
Sources: TypeAlias = Sequence[Callable[[], Stream]]


@configurable("trax.data")
def batcher(
    data_streams: Sources | Callable[[], Sources] = gin.REQUIRED,
    variable_shapes: bool = True,
    batch_size_per_device: int = 32,
    batch_size: int | None = None,
    eval_batch_size: int = 32,
    bucket_length: int = 32,
    buckets: Buckets | None = None,
    buckets_include_inputs_in_length: bool = False,
    batch_shuffle_size: int | None = None,
    max_eval_length: int | None = None,
    id_to_mask: int | None = None,
    strict_pad_on_len: bool = False,
) -> Inputs:
    """Returns `Inputs` whose batches are `(inputs, targets, weights)`.

    Args:
        data_streams: Two functions that return the training and the held-out examples, or a
            function that returns those two, such as `data.data_streams`.
        variable_shapes: Whether to group examples by length. Otherwise they are batched in order.
        batch_size_per_device: Times the number of devices, the default `batch_size`.
        batch_size: The number of training examples of `bucket_length` in a batch.
        eval_batch_size: The same for evaluation.
        bucket_length: The boundaries are 1/4, 1/2, 1, 2, 4, 8 and 16 times this, and each doubling
            halves the batch size. Longer examples come one per device. Batch sizes are rounded
            down to a positive multiple of the number of devices.
        buckets: `(boundaries, batch_sizes)` for `bucket_by_length`, in place of all the above.
        buckets_include_inputs_in_length: Whether an example's length is the greater of its inputs'
            and its targets'. Otherwise it is the targets', unless they are scalars.
        batch_shuffle_size: If given, training batches are shuffled in a window of this size.
        max_eval_length: The last boundary in evaluation; by default `32 * bucket_length`.
        id_to_mask: Targets with this id get the weight 0.
        strict_pad_on_len: Whether batches are always padded to their bucket's boundary.
    """
    sources = data_streams() if callable(data_streams) else data_streams
    if not isinstance(sources, Sequence) or [callable(x) for x in sources] != [True, True]:
        raise TypeError(
            "data_streams must be two functions that return streams of examples, such as "
            f"`(lambda: training, lambda: held_out)`; got {sources!r}."
        )
    train_examples, eval_examples = sources
    batches = functools.partial(
        batch_fn,
        variable_shapes=variable_shapes,
        batch_size_per_device=batch_size_per_device,
        batch_size=batch_size,
        eval_batch_size=eval_batch_size,
        bucket_length=bucket_length,
        buckets=buckets,
        buckets_include_inputs_in_length=buckets_include_inputs_in_length,
        batch_shuffle_size=batch_shuffle_size,
        max_eval_length=max_eval_length,
        id_to_mask=id_to_mask,
        strict_pad_on_len=strict_pad_on_len,
    )
    return Inputs(
        train_stream=lambda n_devices: batches(train_examples(), True, n_devices),
        eval_stream=lambda n_devices: batches(eval_examples(), False, n_devices),
        train_eval_stream=lambda n_devices: batches(train_examples(), False, n_devices),
    )


def batch_fn(
    dataset: Stream,
    training: bool,
    n_devices: int,
    variable_shapes: bool,
    batch_size_per_device: int = 32,
    batch_size: int | None = None,
    eval_batch_size: int = 32,
    bucket_length: int = 32,
    buckets: Buckets | None = None,
    buckets_include_inputs_in_length: bool = False,
    batch_shuffle_size: int | None = None,
    max_eval_length: int | None = None,
    id_to_mask: int | None = None,
    strict_pad_on_len: bool = False,
) -> Iterator[Example]:
    """Batches one stream of examples, for training or evaluation. `batcher` has the arguments."""
    train_batch_size = batch_size or batch_size_per_device * n_devices
    size = train_batch_size if training else eval_batch_size
    if size < 1:
        raise ValueError(f"The batch size must be at least 1; got {size}.")
    size = _round_to_devices(size, n_devices)
    if buckets is None and variable_shapes:
        last_boundary = None if training else (max_eval_length or 32 * bucket_length)
        buckets = _doubling_buckets(bucket_length, size, last_boundary, n_devices)
    if buckets:
        length = functools.partial(_length, with_inputs=buckets_include_inputs_in_length)
        batches = bucket_by_length(dataset, length, buckets[0], buckets[1], strict_pad_on_len)
    else:
        batches = batch(dataset, size)
    if training and batch_shuffle_size is not None:
        batches = shuffle(batches, batch_shuffle_size)
    return add_loss_weights(batches, id_to_mask)


def _doubling_buckets(
    length: int, batch_size: int, last_boundary: int | None, n_devices: int
) -> Buckets:
    """Returns boundaries from `length / 4` to `16 * length`; each doubling halves the batch."""
    factors = [2.0**exponent for exponent in range(-2, 5)]
    boundaries = [int(length * factor) for factor in factors]
    sizes = [int(batch_size / factor) for factor in factors]
    if last_boundary is not None:
        boundaries = [boundary for boundary in boundaries if boundary < last_boundary]
        boundaries.append(last_boundary)
        sizes = [*sizes, batch_size // last_boundary][: len(boundaries)]
    sizes.append(1)  # For examples beyond the last boundary.
    return boundaries, [_round_to_devices(size, n_devices) for size in sizes]


def _round_to_devices(batch_size: int, n_devices: int) -> int:
    """Rounds down to a positive multiple of the number of devices."""
    return max(batch_size // n_devices, 1) * n_devices


def _length(example: Example, with_inputs: bool) -> int:
    inputs, targets = example[:2]
    measured = (inputs, targets) if with_inputs or not np.ndim(targets) else (targets,)
    return max((len(array) for array in measured if np.ndim(array)), default=0)
