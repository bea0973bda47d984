import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import data

TEXT = "".join(f"zeile {i} ü\n" for i in range(400))


def only(stage, example):
    (result,) = stage(iter([example]))
    return result


def test_shuffle_keeps_every_example():
    shuffled = list(data.Shuffle(8)(range(100)))
    assert shuffled != sorted(shuffled) == list(range(100))


def test_bare_arrays_are_batched_along_the_first_axis():
    (batch,) = data.Batch(2)(np.arange(9).reshape(3, 3))
    assert batch.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_padding_to_a_multiple_and_with_the_default_value():
    assert only(data.PadToLength({0: 4}, multiple=True), np.ones(5)).tolist() == [1] * 5 + [0] * 3
    assert len(only(data.PadToLength({0: 4}, multiple=True), np.ones(8))) == 8


def test_truncating_a_matrix_keeps_its_corner():
    (corner,) = only(data.TruncateToLength({0: (2, 2)}), np.arange(9).reshape(3, 3))
    assert corner.tolist() == [[0, 1], [3, 4]]


def test_an_example_too_long_for_every_bucket_is_not_dropped_silently():
    with pytest.raises(ValueError, match="length 9"):
        only(data.BucketByLength([4], [1]), (np.ones(9), np.int32(1)))


def test_make_inputs_chains_stages():
    def source(_):
        return itertools.repeat((np.ones(3), np.int32(1)))

    inputs = data.make_inputs([source, data.Batch(4), data.AddLossWeights()])
    assert (inputs.input_shape, inputs.target_dtype) == ((3,), np.int32)
    assert [x.shape for x in next(inputs.eval_stream(1))] == [(4, 3), (4,), (4,)]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


def test_training_never_sees_the_held_out_end_which_evaluation_covers(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(bytes(range(20, 120)))
    inputs = data.text_inputs(path, length=4, batch_size=2, held_out=0.2)
    trained = np.concatenate([ids for ids, _, _ in itertools.islice(inputs.train_stream(1), 500)])
    evaluated = np.concatenate([ids for ids, _, _ in inputs.eval_stream(1)])
    assert set(trained.ravel()) == set(range(20, 100))
    assert set(evaluated.ravel()) == set(range(100, 120))
    assert (np.diff(trained) == 1).all()


def test_pairs_continue_each_other(text_file):
    first, second = next(data.text_pair_inputs(text_file, length=16).train_stream(1))
    assert first.shape == second.shape == (32, 16)
    assert all(bytes([*a, *b]) in TEXT.encode() for a, b in zip(first, second, strict=True))


def test_the_training_stream_can_go_on_from_its_state(text_file):
    stream, other = (data.text_inputs(text_file).train_stream(1) for _ in range(2))
    assert not np.array_equal(next(stream)[0], next(other)[0])
    next(stream)
    other.set_state(stream.get_state())
    assert_array_equal(next(other)[0], next(stream)[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(text_file, encoding, newline):
    expected = data.text_inputs(text_file).eval_stream(1)
    text_file.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert_array_equal(data.text_inputs(text_file).eval_stream(1), expected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"fine\n" + TEXT.encode("cp1252"), r"text.txt:2: the file is not UTF-8 text \(byte 0xfc"),
        (("abc" * 999).encode("utf-16-le"), "text.txt:1: the file holds zero bytes"),
        (b"", "has 0 bytes.* takes 640"),
        (b"x" * 600, "has 600 bytes"),
    ],
    ids=["cp1252", "unmarked UTF-16", "empty", "short"],
)
def test_unusable_text_is_refused_with_the_reason(text_file, content, reason):
    text_file.write_bytes(content)
    with pytest.raises(ValueError, match=reason):
        data.text_inputs(text_file)
