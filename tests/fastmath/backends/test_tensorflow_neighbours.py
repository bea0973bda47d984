"""The backend extends `tf.Tensor` for the whole process. Other code must compute as before."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import fastmath

tf = pytest.importorskip("tensorflow")


@pytest.fixture(autouse=True)
def _backend_is_loaded(on_tensorflow):
    """Every test here runs with the backend chosen."""


def test_a_pipeline_keeps_its_64_bits_and_its_strings():
    def prepare(x):
        return {
            "id": x["id"] * 2 + np.int64(2**40),
            "share": x["id"] / 3,
            "precise": tf.cast(x["id"], tf.float64) * 0.1 + np.float64(1e-12),
            "text": x["text"] + "!",
            "word": tf.strings.split(x["text"])[0],
        }

    dataset = tf.data.Dataset.from_tensor_slices({"id": np.arange(2), "text": ["a b", "c d"]})
    (example,) = fastmath.dataset_as_numpy(
        dataset.filter(lambda x: x["text"] == "c d").map(prepare)
    )
    expected = {
        "id": 2**40 + 2,
        "share": 1 / 3,
        "precise": 0.1 + 1e-12,
        "text": b"c d!",
        "word": b"c",
    }
    assert example == expected
    assert [example[name].dtype for name in ("id", "share")] == [np.int64, np.float64]


def test_ragged_tensors_images_and_autograph_work():
    def prepare(n):
        total = tf.constant(0, tf.int64)
        for i in tf.range(n):
            total += i
        image = tf.image.resize(tf.fill([2, 2, 1], tf.cast(n, tf.uint8)), [1, 1]) / 2
        return total, image[0, 0, 0], (tf.ragged.range([n, 1]) + 1).to_tensor()

    ((total, pixel, rows),) = fastmath.dataset_as_numpy(tf.data.Dataset.range(3, 4).map(prepare))
    assert (total, pixel, rows.tolist()) == (3, 1.5, [[1, 2, 3], [1, 0, 0]])


@pytest.mark.parametrize(
    "f", [np.sum, np.mean, np.max, np.argmax, np.argsort, np.cumsum, np.round, np.ravel, np.squeeze]
)
def test_numpy_sees_a_tensor_as_the_array_that_it_holds(f):
    x = np.array([[1 + 1e-12], [2.0**40]])
    assert_array_equal(np.asarray(f(tf.constant(x))), f(x), strict=True)


def test_tensorflow_keeps_its_own_defaults():
    assert tf.experimental.numpy.ones(1).dtype == tf.float64
    assert (tf.ones((1, 1), tf.float64) @ np.full((1, 1), 0.1)).numpy().item() == 0.1
    assert (tf.TensorShape([2]) + (None,)).as_list() == [2, None]  # noqa: RUF005


@pytest.mark.slow
def test_tensorflow_datasets_decodes_examples_as_usual():
    tfds = pytest.importorskip("tensorflow_datasets")
    kinds = {
        "id": np.int64,
        "text": tfds.features.Text(),
        "scores": tfds.features.Sequence(np.float64),
    }
    features = tfds.features.FeaturesDict(kinds)
    records = [
        features.serialize_example({"id": 2**40 + i, "text": text, "scores": [0.5, i]})
        for i, text in enumerate("ab")
    ]
    dataset = tf.data.Dataset.from_tensor_slices(records).map(features.deserialize_example)
    (example,) = tfds.as_numpy(dataset.filter(lambda example: example["text"] == "b"))
    assert (example["id"], example["text"]) == (2**40 + 1, b"b")
    assert_array_equal(example["scores"], np.array([0.5, 1.0]), strict=True)
