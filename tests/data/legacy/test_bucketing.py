import itertools

import gin
import numpy as np
import pytest

from stackwise import data
from stackwise.data.legacy.bucketing import batch_fn


def batch_shape(length, training=True, n_devices=1, variable_shapes=True, **options):
    examples = itertools.repeat((np.ones(length), np.ones(length)))
    return next(batch_fn(examples, training, n_devices, variable_shapes, **options))[1].shape


def numbered(start):
    return lambda: ((np.array([i]), np.array([i % 3])) for i in range(start, start + 12))


# Recorded from Trax, for the lengths 3, 9, 33, 65, 257 and 513.
@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, [(128, 4), (64, 16), (16, 64), (8, 128), (2, 512), (1, 513)]),
        ({"n_devices": 3}, [(384, 4), (192, 16), (48, 64), (24, 128), (6, 512), (3, 513)]),
        (
            {"n_devices": 8, "batch_size": 20},
            [(64, 4), (32, 16), (8, 64), (8, 128), (8, 512), (8, 513)],
        ),
        (
            {"training": False, "n_devices": 3, "eval_batch_size": 7},
            [(24, 4), (12, 16), (3, 64), (3, 128), (3, 512), (3, 1024)],
        ),
        (
            {"training": False, "max_eval_length": 100},
            [(128, 4), (64, 16), (16, 64), (8, 100), (1, 257), (1, 513)],
        ),
        (
            {"bucket_length": 10, "batch_size_per_device": 5},
            [(10, 5), (5, 10), (1, 40), (1, 80), (1, 257), (1, 513)],
        ),
        ({"strict_pad_on_len": True}, [(128, 8), (64, 16), (16, 64), (8, 128), (2, 512), (1, 513)]),
        (
            {"variable_shapes": False, "n_devices": 3, "batch_size": 7},
            [(6, 3), (6, 9), (6, 33), (6, 65), (6, 257), (6, 513)],
        ),
        (
            {"variable_shapes": False, "n_devices": 2, "buckets": ([4, 16], [5, 3, 2])},
            [(5, 4), (3, 16), (2, 33), (2, 65), (2, 257), (2, 513)],
        ),
    ],
)
def test_batch_shapes_are_those_of_trax(options, shapes):
    assert [batch_shape(length, **options) for length in (3, 9, 33, 65, 257, 513)] == shapes


def test_evaluation_takes_examples_beyond_its_last_boundary():
    assert batch_shape(2000, training=False, n_devices=2) == (2, 2000)


@pytest.mark.parametrize(
    ("targets", "with_inputs", "shape"),
    [(np.ones(3), False, (128, 100)), (np.ones(3), True, (8, 128)), (np.int32(1), False, (8, 128))],
)
def test_which_arrays_decide_the_bucket(targets, with_inputs, shape):
    examples = itertools.repeat((np.ones(100), targets))
    batches = batch_fn(examples, True, 1, True, buckets_include_inputs_in_length=with_inputs)
    assert next(batches)[0].shape == shape


def test_the_three_streams_have_their_own_examples_sizes_and_order():
    sources = numbered(0), numbered(100)
    inputs = data.batcher(sources, False, batch_size=2, eval_batch_size=6, batch_shuffle_size=3)

    def ids(stream):
        return [batch[0].ravel().tolist() for batch in stream]

    assert ids(inputs.train_stream(1)) == [[0, 1], [2, 3], [6, 7], [10, 11], [4, 5], [8, 9]]
    assert ids(inputs.eval_stream(1)) == [[*range(100, 106)], [*range(106, 112)]]
    assert ids(inputs.train_eval_stream(1)) == [[*range(6)], [*range(6, 12)]]


def test_gin_configures_it_and_the_masked_id_has_no_weight():
    gin.bind_parameter("trax.data.batcher.data_streams", lambda: (numbered(0), numbered(0)))
    gin.parse_config("batcher.id_to_mask = 1\nbatcher.buckets = ([1], [4, 1])")
    assert next(data.batcher().train_stream(1))[2].tolist() == [[1], [0], [1], [1]]


def test_streams_in_place_of_functions_are_refused():
    with pytest.raises(TypeError, match="two functions that return streams"):
        data.batcher((numbered(0)(), numbered(0)()))
