import gin
import numpy as np
import pytest

from stackwise import data
from stackwise.data.legacy.datasets import dataset_to_stream

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tensorflow_datasets")


def two_examples():
    examples = [{"inputs": [1, 2, 3], "targets": [5]}, {"inputs": [4], "targets": [6, 7, 8]}]
    signature = dict.fromkeys(examples[0], tf.TensorSpec([None], tf.int64))
    return tf.data.Dataset.from_generator(lambda: examples, output_signature=signature)


@pytest.mark.parametrize(
    ("function", "arguments", "name", "expected"),
    [  # Recorded from Trax.
        (data.lm_token_preprocessing, (True,), "targets", [[1, 2, 3, 0, 5], [4, 0, 6, 7, 8]]),
        (data.lm_token_preprocessing, (True,), "mask", [[0, 0, 0, 0, 1], [0, 0, 1, 1, 1]]),
        (data.filter_dataset_on_len, (True, {"inputs": (1, 2)}), "inputs", [[4]]),
        (data.filter_dataset_on_len, (False, {"inputs": (1, 2)}), "inputs", [[1, 2, 3], [4]]),
        (data.filter_dataset_on_len, (False, {"inputs": (3, 3)}, True), "inputs", [[1, 2, 3]]),
        (data.filter_dataset_on_len, (True, {"inputs": (2, 9), "targets": (2, 9)}), "inputs", []),
        (data.truncate_dataset_on_len, (True, {"inputs": 2}), "inputs", [[1, 2], [4]]),
        (data.truncate_dataset_on_len, (False, {"inputs": 2}), "inputs", [[1, 2, 3], [4]]),
        (data.truncate_dataset_on_len, (False, {"inputs": 2}, True), "inputs", [[1, 2], [4]]),
        (data.pad_dataset_to_length, (False, {"inputs": 2}), "inputs", [[1, 2, 3], [4, 0]]),
        (data.pad_dataset_to_length, (False,), "inputs", [[1, 2, 3], [4]]),
        (data.add_eos_to_output_features, (True,), "targets", [[5, 1], [6, 7, 8, 1]]),
        (data.add_eos_to_output_features, (True, ["inputs"], 7), "inputs", [[1, 2, 3, 7], [4, 7]]),
    ],
)
def test_preprocessing_of_features(function, arguments, name, expected):
    assert [x[name].numpy().tolist() for x in function(two_examples(), *arguments)] == expected


def test_concatenating_pairs():
    gin.parse_config("concat_preprocess.pad_symbol = 9")
    pairs = data.concat_preprocess(two_examples().map(lambda x: (x, x["targets"])), True)
    assert np.array(next(dataset_to_stream(pairs, "inputs"))).tolist() == [[9, 1, 2, 3, 9, 5]] * 2


@pytest.mark.parametrize(("shape", "squeezed"), [((2, 1, 1), (2, 1)), ((2, 2), (2, 2)), ((), ())])
def test_squeezing_targets(shape, squeezed):
    pairs = tf.data.Dataset.from_tensors(({"inputs": 1}, np.ones(shape)))
    assert [y.shape for _, y in data.squeeze_targets_preprocess(pairs, True)] == [squeezed]
