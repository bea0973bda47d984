import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import data
from stackwise.data.legacy import synthetic


def answer_lengths(stream):
    return {int(weights[0].sum()) for _, _, weights in itertools.islice(stream, 200)}


# Literal numbers were recorded from Trax, with both global generators seeded with 0.


def test_random_inputs():
    stream = data.random_inputs((2, 3), output_shape=(500,)).train_stream(1)
    inputs, targets = next(stream)
    assert inputs.tolist() == [[172, 47, 117], [192, 67, 251]]
    assert (set(targets), targets.dtype) == (set(range(10)), np.int32)
    inputs, _ = next(data.random_inputs((500,), np.float32, (-1, 1), (500,)).eval_stream(1))
    assert (inputs.dtype, len(set(inputs))) == (np.float32, 500)
    assert_allclose([inputs.min(), inputs.max()], [-1, 1], atol=0.05)


def test_only_the_reversed_copy_has_weight():
    task = data.sequence_copy_inputs(10, 2, 8, 10, 14, reverse=True, pad_to_multiple=6)
    ids, targets, weights = next(task.train_stream(1))
    assert ids[0].tolist() == [0, 5, 8, 6, 1, 4, 4, 4, 0, 4, 4, 4, 1, 6, 8, 5, 0, 0]
    assert_array_equal(targets, ids)
    assert weights.tolist() == [[0] * 9 + [1] * 7 + [0] * 2] * 2


@pytest.mark.parametrize(
    ("task", "eval_limits", "train_lengths", "eval_lengths"),
    [
        (data.sequence_copy_inputs, (5, 7), {1, 2, 3}, {5, 6}),
        (data.sequence_copy_inputs, (5, 5), {1, 2, 3}, {5}),
        (data.simple_sequence_copy_inputs, (5, 7), {1, 2, 3, 4}, {5, 6, 7}),
    ],
)
def test_word_lengths(task, eval_limits, train_lengths, eval_lengths):
    inputs = task(10, 1, 4, *eval_limits)
    assert answer_lengths(inputs.train_stream(1)) == train_lengths
    assert answer_lengths(inputs.eval_stream(1)) == eval_lengths


def test_addition_as_a_language_model_sees_it():
    ids, _, weights = next(data.addition_inputs(13, 2, 8, 10, 14, 4).train_stream(1))
    assert ids[1].tolist() == [12, 8, 7, 10, 11, 9, 12, 6, 8, 10] + [0] * 6  # 967 + 8 = 975.
    assert weights[1].tolist() == [0] * 7 + [1] * 3 + [0] * 6


def test_sums_are_right_beyond_64_bits():
    def text(ids):
        return "".join(" 0123456789+"[i] for i in ids[::-1]).strip()

    questions, sums, weights = next(data.addition_input_stream(13, 50, 50, 60, encdec=True))
    assert [sum(map(int, text(q).split("+"))) for q in questions] == [int(text(s)) for s in sums]
    assert_array_equal(weights, sums != 0)
    assert max(len(text(q)) for q in questions) == 60


def test_digits():
    assert synthetic.number_to_lower_endian(0, 10) == [0]
    assert synthetic.number_to_lower_endian(120, 10) == [0, 2, 1]
    assert synthetic.lower_endian_to_number(np.ones(70, np.int64), 2) == 2**70 - 1
    assert synthetic.random_number_lower_endian(5, 10) == [5, 0, 3, 3, 8]


def test_sines():
    series, actions, targets, weights = next(data.sine_inputs(2, 3).train_stream(1))
    expected = [[-0.958029, -0.788789, -0.512097], [-0.061485, -0.767410, -0.993132]]
    assert_allclose([series, targets], [expected] * 2, atol=1e-6)
    assert (actions.tolist(), weights.tolist()) == ([[0] * 3] * 2, [[1] * 3] * 2)


@pytest.mark.parametrize(
    ("task", "arguments", "reason"),
    [
        (data.sequence_copy_inputs, (10, 1, 1, 5, 7), "train_length"),
        (data.simple_sequence_copy_inputs, (10, 1, 4, 7, 5), "eval_min_length"),
        (data.addition_input_stream, (4, 1, 3, 5), "vocab_size >= 5"),
    ],
)
def test_impossible_tasks_are_refused(task, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        task(*arguments)
