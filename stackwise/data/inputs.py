"""`Inputs`, the data of one training run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gin
import numpy as np

from stackwise.config import configurable
from stackwise.data.batching import pad_to_max_dims
from stackwise.data.streams import Example, Serial, Stage, Stream

__all__ = ["Inputs", "make_inputs", "pad_to_max_dims"]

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
        return tuple(np.shape(self._first_batch[1])[1:])

    @property
    def input_dtype(self) -> Any:
        """The dtype of the inputs."""
        return self._first_batch[0].dtype

    @property
    def target_dtype(self) -> Any:
        """The dtype of the targets."""
        return self._first_batch[1].dtype

    @property
    def example_shape_dtype(self) -> tuple[list[tuple[int, ...]], list[Any]]:
        """The shapes and the dtypes of a batch's arrays."""
        return [x.shape for x in self._first_batch], [x.dtype for x in self._first_batch]

    @functools.cached_property
    def _first_batch(self) -> Example:
        return next(iter(self._train_stream(1)))


@configurable("trax.data")
def make_inputs(
    train_stream: Stage | Sequence[Stage] = gin.REQUIRED,
    eval_stream: Stage | Sequence[Stage] | None = None,
) -> Inputs:
    """Makes `Inputs` from pipelines, each a source or a list of a source and its stages."""
    train, held_out = Serial(train_stream), Serial(eval_stream or train_stream)
    return Inputs(lambda _: train(), lambda _: held_out())
