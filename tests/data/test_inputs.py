import itertools

import gin
import numpy as np
from data.helpers import letters, take

from stackwise import data


def test_make_inputs_chains_stages():
    def source(_):
        return itertools.repeat((np.ones(3), np.int32(1)))

    inputs = data.make_inputs([source, data.Batch(4), data.AddLossWeights()])
    assert (inputs.input_shape, inputs.target_dtype) == ((3,), np.int32)
    assert [x.shape for x in next(inputs.eval_stream(1))] == [(4, 3), (4,), (4,)]


def test_make_inputs_takes_an_iterator_whose_one_array_is_its_target():
    inputs = data.make_inputs(itertools.repeat((np.ones((2, 3), np.int8),)))
    assert (inputs.target_shape, inputs.target_dtype) == ((3,), np.int8)


def test_streams_from_gin_lists():
    gin.bind_parameter("make_additional_stream.stream", [lambda _: "abc", data.Dup()])
    gin.bind_parameter("make_parallel_stream.streams", letters(2))
    assert next(data.make_additional_stream()) == ("a", "a")
    assert take(data.make_parallel_stream(counters=[1, 2]), 6) == list("abbabb")
