import itertools
import threading

import gin
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import data
from stackwise.data.stages.batching import pad_to_max_dims


def letters(n):
    return [lambda letter=letter: itertools.repeat(letter) for letter in "abcd"[:n]]


def take(stream, n):
    return list(itertools.islice(stream, n))


GRADUAL = {"gradually_reweight": True}
REMAINDERS = {**GRADUAL, "use_remainders": True}


@pytest.mark.parametrize(
    ("counters", "options", "order"),
    [  # Recorded from Trax.
        ((2, 4, 9), {}, "abcabcbcbcccccc" * 2),
        ((9, 4, 2), {}, "abcabcababaaaaa" + "bcabcababaaaaaa"),
        ((0, 2, 1), {}, "bcb" + "cbb" * 2),
        ((2, 4, 9), {"reweight_by_minimum": True}, "abcbccc" * 2),
        ((0.25, 0.75), {"reweight_by_minimum": True}, "abbb" * 2),
        ((2, 4, 9), GRADUAL, "abccbcc" * 2),
        ((1, 2, 4, 8), GRADUAL, "abcddcddbcddcdd" * 2),
        ((2, 4, 9), REMAINDERS, "abccbccabbccccc" * 2),
        ((4, 9, 2), REMAINDERS, "cabbabbcaabbbbb" * 2),
        ((10**12, 2 * 10**12), REMAINDERS, "abbaaaa"),
    ],
)
def test_parallel_order(counters, options, order):
    mixed = data.Parallel(letters(len(counters)), counters, **options)()
    assert "".join(take(mixed, len(order))) == order


def test_parallel_hands_its_stream_to_every_source_and_ends_with_the_first():
    assert list(data.Parallel([iter, lambda text: text.upper() * 9])("ab")) == list("aAbB")
    assert list(data.Parallel([lambda _: "ab", lambda: "AB"])()) == list("aAbB")


@pytest.mark.parametrize("counters", [(1,), (0, 0), (1, -1), (1, 1.5)])
def test_parallel_refuses_unusable_counters(counters):
    with pytest.raises(ValueError, match="counter"):
        data.Parallel(letters(2), counters)


def test_streams_from_gin_lists():
    gin.bind_parameter("make_additional_stream.stream", [lambda _: "abc", data.Dup()])
    gin.bind_parameter("make_parallel_stream.streams", letters(2))
    assert next(data.make_additional_stream()) == ("a", "a")
    assert take(data.make_parallel_stream(counters=[1, 2]), 6) == list("abbabb")


def test_make_inputs_takes_an_iterator_whose_one_array_is_its_target():
    inputs = data.make_inputs(itertools.repeat((np.ones((2, 3), np.int8),)))
    assert (inputs.target_shape, inputs.target_dtype) == ((3,), np.int8)


def test_prefetch_keeps_the_order_ends_and_passes_errors_on():
    assert list(data.Prefetch(3)([None, *range(20)])) == [None, *range(20)]
    stream = data.Prefetch()(1 / n for n in (1, 2, 0))
    assert take(stream, 2) == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_prefetch_reads_ahead_while_the_reader_is_busy():
    has_read_ahead = threading.Event()

    def source():
        yield from (0, 1)
        has_read_ahead.set()
        yield 2

    stream = data.Prefetch(2)(source())
    assert next(stream) == 0
    assert has_read_ahead.wait(60)


def test_one_boundary_per_axis_pads_to_its_multiples():
    arrays = [np.ones((2, 3)), np.ones((5, 1))]
    assert pad_to_max_dims(arrays, [4, 12]).shape == (2, 8, 12)
    assert pad_to_max_dims(arrays, [None, 12]).shape == (2, 5, 12)
    with pytest.raises(ValueError, match="each of the 2 axes"):
        pad_to_max_dims(arrays, [4])


def test_buckets_drop_leftovers_and_pad_short_batches_to_a_power_of_two():
    batches = data.BucketByLength([32], [2, 1])(np.ones(n) for n in (3, 5, 16, 2, 7))
    assert [batch.shape for batch in batches] == [(2, 8), (2, 32)]


def test_pad_to_length_pads_only_the_first_axis_and_needs_lengths():
    (padded,) = data.PadToLength({0: 3}, {0: 7})([np.ones((2, 2))])
    assert_array_equal(padded, [[1, 1], [1, 1], [7, 7]])
    with pytest.raises(ValueError, match="needs len_map"):
        data.PadToLength()


def test_log_prints_some_examples_and_passes_all(capsys):
    examples = [(np.zeros(n, np.int32), "text") for n in range(1, 4)]
    assert list(data.Log(2)(examples)) == examples
    assert capsys.readouterr().out.splitlines() == [
        f"(ShapeDtype{{shape:({n},), dtype:int32}}, 'text')" for n in (1, 3)
    ]
    list(data.Log(only_shapes=False)([np.arange(2)]))
    assert capsys.readouterr().out == "[0 1]\n"


@pytest.mark.parametrize(("method", "numbers"), [("pow", [1, 2, 4]), ("every", [1, 2, 3, 4, 5])])
def test_debug_pipeline_prints_only_when_gin_asks(capsys, method, numbers):
    def tens(n):
        yield from range(10, 10 * n + 1, 10)

    assert data.debug_pipeline(tens) is tens
    gin.parse_config("trax.data.debug_data_pipeline.debug_pipeline.debug = True")
    assert list(data.debug_pipeline(tens, method=method)(5)) == [10, 20, 30, 40, 50]
    assert capsys.readouterr().out == "".join(f"tens example[{n}] = {n}0\n" for n in numbers)
