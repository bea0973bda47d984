"""`Inputs`, the data of one training run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import gin
import numpy as np

from stackwise.config import configurable
from stackwise.data.stages.batching import pad_to_max_dims
from stackwise.data.stages.mixing import Parallel
from stackwise.data.stages.pipelines import Serial, Stage
from stackwise.data.streams.positions import Example, Stream

__all__ = [
    "Inputs",
    "make_additional_stream",
    "make_inputs",
    "make_parallel_stream",
    "pad_to_max_dims",
]

Pipeline: TypeAlias = Stage | Sequence[Stage]
StreamMaker: TypeAlias = Callable[[int], Stream]


class Inputs:
    """Streams of batches for training and evaluation.

    Each argument is a function from the number of devices to a stream. The two for evaluation, on
    held-out and on training data, default to `train_stream`.
    """

    def __init__(
        self,
        train_stream: StreamMaker,
        eval_stream: StreamMaker | None = None,
        train_eval_stream: StreamMaker | None = None,
    ) -> None:
        if not callable(train_stream):
            raise ValueError("Inputs takes functions, not streams. Pass `lambda _: stream`.")
        self._train_stream = train_stream
        self._eval_stream = eval_stream or train_stream
        self._train_eval_stream = train_eval_stream or train_stream

    def train_stream(self, n_devices: int) -> Stream:
        """Returns a stream of training batches."""
        return self._train_stream(n_devices)

    def eval_stream(self, n_devices: int) -> Stream:
        """Returns a stream of held-out batches."""
        return self._eval_stream(n_devices)

    def train_eval_stream(self, n_devices: int) -> Stream:
        """Returns a stream of training batches, for evaluation."""
        return self._train_eval_stream(n_devices)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example's inputs."""
        return tuple(np.shape(self._first_batch[0])[1:])

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one example's targets."""
        return tuple(np.shape(self._first_targets)[1:])

    @property
    def input_dtype(self) -> np.dtype:
        """The dtype of the inputs."""
        return self._first_batch[0].dtype

    @property
    def target_dtype(self) -> np.dtype:
        """The dtype of the targets."""
        return self._first_targets.dtype

    @property
    def example_shape_dtype(self) -> tuple[list[tuple[int, ...]], list[np.dtype]]:
        """The shapes and the dtypes of a batch's arrays."""
        return [x.shape for x in self._first_batch], [x.dtype for x in self._first_batch]

    @property
    def _first_targets(self) -> np.ndarray:
        batch = self._first_batch
        return batch[1] if len(batch) > 1 else batch[0]  # A batch of one array is its own target.

    @functools.cached_property
    def _first_batch(self) -> Sequence[np.ndarray]:
        batch: Sequence[np.ndarray] = next(iter(self._train_stream(1)))
        return batch


@configurable("trax.data")
def make_inputs(
    train_stream: Pipeline | Iterator[Example] = gin.REQUIRED,
    eval_stream: Pipeline | Iterator[Example] | None = None,
) -> Inputs:
    """Makes `Inputs` from pipelines: each a source, a list of stages, or an iterator."""
    return Inputs(_stream_maker(train_stream), _stream_maker(eval_stream or train_stream))


def _stream_maker(pipeline: Pipeline | Iterator[Example]) -> StreamMaker:
    return lambda _: pipeline if isinstance(pipeline, Iterator) else Serial(pipeline)()


@configurable("trax.data")
def make_additional_stream(stream: Pipeline = gin.REQUIRED) -> Iterator[Example]:
    """Starts a pipeline that a gin file lists, and returns its stream."""
    return Serial(stream)()


@configurable("trax.data")
def make_parallel_stream(
    streams: Sequence[Stage] = gin.REQUIRED, counters: Sequence[int] | None = None
) -> Iterator[Example]:
    """Starts the sources that a gin file lists, and mixes them as `Parallel` does."""
    return Parallel(streams, counters)()
