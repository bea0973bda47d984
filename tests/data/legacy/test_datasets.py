"""Tests on a data set that is written here. Nothing uses the network."""

from unittest import mock

import numpy as np
import pytest
from data.helpers import take

from stackwise import config, data, fastmath
from stackwise.data.legacy.datasets import dataset_to_stream, download_and_prepare

tf = pytest.importorskip("tensorflow")
tfds = pytest.importorskip("tensorflow_datasets")


class Counting(tfds.core.GeneratorBasedBuilder):
    """Example `n` has `1 + n % 3` copies of `n` as its inputs."""

    VERSION = tfds.core.Version("1.0.0")
    SPLITS = (("train", 0, 10), ("validation", 100, 103), ("test", 200, 202))
    SUPERVISED_KEYS = ("inputs", "n")

    def _info(self):
        ids = tfds.features.Tensor(shape=(None,), dtype=np.int64)
        features = {"n": np.int64, "text": tfds.features.Text(), "inputs": ids, "targets": ids}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=self.SUPERVISED_KEYS,
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(*limits) for name, *limits in self.SPLITS}

    def _generate_examples(self, start, stop):
        for n in range(start, stop):
            yield n, {"n": n, "text": f"é{n}", "inputs": [n] * (1 + n % 3), "targets": [n + 1]}


class Matched(Counting):
    SPLITS = (("validation_matched", 0, 1), ("validation_mismatched", 1, 2), ("test", 2, 3))


class OnlyTrain(Counting):
    SPLITS = (("train", 0, 4),)
    SUPERVISED_KEYS = None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise TensorFlow Datasets may look for a prepared copy in Google's bucket.
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield tmp_path_factory.mktemp("data_sets")


def numbers(folder, n, name="counting", **options):
    return [number for (number,) in take(data.TFDS(name, folder, keys=["n"], **options)(), n)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [*range(10), 0]),
        ({"train": False}, [100, 101, 102, 100]),
        ({"host_id": 1, "n_hosts": 3}, [3, 4, 5, 3]),
        ({"eval_holdout_size": 0.25, "host_id": 1, "n_hosts": 2}, [4, 5, 6, 7, 4]),
        ({"eval_holdout_size": 0.25, "train": False}, [8, 9, 8]),
        ({"name": "matched", "train": False}, [0, 0]),
        ({"name": "matched", "train": False, "use_alt_eval": True}, [1, 1]),
        ({"tfds_preprocess_fn": lambda dataset: dataset.skip(8)}, [8, 9, 8]),
    ],
)
def test_which_examples_are_repeated(folder, options, expected):
    assert numbers(folder, len(expected), shuffle_train=False, **options) == expected


def test_a_text_pipeline_and_the_default_keys(folder):
    source = data.TFDS("counting", folder, keys=("text", "n"), train=False)
    ids, n = next(data.Serial(source, data.Tokenize([0], "char"), data.Batch(2))())
    assert [bytes(row).decode() for row in ids.tolist()] == ["é100", "é101"]
    assert n.tolist() == [100, 101]
    inputs, n = next(data.TFDS("counting", folder, train=False)(None))
    assert (inputs.tolist(), n) == ([100, 100], 100)
    assert download_and_prepare("counting", folder) == str(folder)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("counting", {"keys": ["label"]}, r"no feature 'label'. Choose among \['inputs', 'n'"),
        ("counting", {"eval_holdout_size": 3}, "a share of the 10 training examples"),
        ("counting", {"eval_holdout_size": 0.01}, "must take some of them"),
        ("counting", {"host_id": 2, "n_hosts": 2}, "host_id < n_hosts"),
        ("matched", {}, "no split 'train'"),
        ("only_train", {"train": False}, "eval_holdout_size=0.1"),
        ("only_train", {}, "Give keys"),
    ],
)
def test_impossible_requests_are_refused(folder, name, options, reason):
    with pytest.raises(ValueError, match=reason):
        data.TFDS(name, folder, **options)


def test_data_streams_are_shuffled_by_the_seed_and_keep_pairs_together(folder):
    def read(seed):
        np.random.seed(seed)
        sources = data.data_streams("counting", folder, shuffle_buffer_size=4)
        return [[(inputs[0], n) for inputs, n in take(source(), 40)] for source in sources]

    training, evaluation = read(0)
    assert set(training) == {(n, n) for n in range(10)}
    assert set(evaluation) == {(n, n) for n in range(100, 103)}
    assert read(0) == [training, evaluation] != read(1)


def test_a_gin_file_of_trax_feeds_batcher(folder):
    bindings = f"""
        batcher.data_streams = @data.data_streams
        batcher.buckets = ([8], [2, 1])
        data_streams.dataset_name = 'only_train'
        data_streams.data_dir = {str(folder)!r}
        data_streams.eval_holdout_size = 0.25
        data_streams.bare_preprocess_fn = @trax.data.lm_token_preprocessing
    """
    config.load_config(bindings=[line.strip() for line in bindings.strip().splitlines()])
    batch = next(data.batcher().eval_stream(1))
    assert [array[0].tolist() for array in batch] == [[3, 0, 4, 0], [3, 0, 4, 0], [0, 0, 1, 0]]


def test_preprocess_fn_sees_pairs_and_whether_it_is_training(folder):
    def mark(dataset, training):
        return dataset.map(lambda features, targets: (features, 1000 * int(training) + targets))

    sources = data.data_streams("counting", folder, mark, input_name="n", target_name="targets")
    assert [(targets - n).tolist() for n, targets in (next(s()) for s in sources)] == [[1001], [1]]


def test_scalar_bytes_are_widened_and_images_are_not():
    dataset = tf.data.Dataset.from_tensors(({"image": np.ones(2, np.uint8)}, np.uint8(1)))
    assert [x.dtype for x in next(dataset_to_stream(dataset, "image"))] == [np.uint8, np.int32]


def test_the_gpus_are_left_to_jax(folder, monkeypatch):
    hide = mock.Mock()
    monkeypatch.setattr(tf.config, "set_visible_devices", hide)
    with fastmath.use_backend("tensorflow-numpy"):
        numbers(folder, 1)
    hide.assert_not_called()
    numbers(folder, 1)
    hide.assert_called_with([], "GPU")
    hide.side_effect = RuntimeError("Visible devices cannot be modified after being initialized")
    with pytest.warns(UserWarning, match="TensorFlow has started on a GPU"):
        assert numbers(folder, 1, shuffle_train=False) == [0]
