"""The literal examples are recorded from Trax. Data sets are written here, and none is fetched."""

import itertools
import re

import gin
import numpy as np
import pytest
from data.helpers import take

from stackwise import config, data

tf = pytest.importorskip("tensorflow")
tfds = pytest.importorskip("tensorflow_datasets")
sentencepiece = pytest.importorskip("sentencepiece")

pytestmark = pytest.mark.slow

A, B, C = ([5, 6], [7, 1]), ([5, 6, 8], [9, 1]), ([5], [7, 8, 9, 1])
IMAGE = np.array([[[0, 51, 255], [1, 2, 3]]], np.uint8)


def pairs():
    examples = [({"inputs": x, "targets": y}, y) for x, y in (A, B, C)]
    ids = tf.TensorSpec([None], tf.int64)
    signature = {"inputs": ids, "targets": ids}, ids
    return tf.data.Dataset.from_generator(lambda: examples, output_signature=signature)


def one(element):
    return tf.data.Dataset.from_tensors(element)


def listed(dataset):
    return [
        tf.nest.map_structure(lambda x: np.array(x).tolist(), x) for x in tfds.as_numpy(dataset)
    ]


def rekey(**key_map):
    return data.get_t5_preprocessor_by_name("rekey", {"key_map": key_map})


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A model in which 0 pads, 1 ends, 2 is unknown, and the words a to h are 3 to 10."""
    prefix = tmp_path_factory.mktemp("vocabulary") / "pieces"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join("abcdefgh"[:n]) for n in range(1, 9)),
        model_prefix=prefix,
        model_type="word",
        vocab_size=11,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    return f"{prefix}.model"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Writes a data set under a name that TensorFlow Datasets finds only in its folder."""
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def write(features, **splits):
        splits = {name: list(enumerate(examples)) for name, examples in splits.items()}
        tfds.dataset_builders.store_as_tfds_dataset(
            "local", "1.0.0", tfds.features.FeaturesDict(features), splits, data_dir=tmp_path
        )
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("name", "arguments", "kept"),
    [
        ("lm1b_preprocess", (True, 2, 4), [A, B]),
        ("lm1b_preprocess", (False, 2, 4), [A, B, C]),
        ("lm1b_preprocess", (True, 0, 1), [A, B, C]),
        ("wmt_preprocess", (True, 2, 3), [A]),
        ("wmt_preprocess", (False, 2, 3), [A, B]),
        ("wmt_preprocess", (False, 2), [A, B, C]),
    ],
)
def test_limits_on_lengths(name, arguments, kept):
    result = listed(getattr(data, name)(pairs(), *arguments))
    assert [(features["inputs"], targets) for features, targets in result] == kept


def test_pairs_are_joined_after_filtering():
    joined, ids = data.wmt_concat_preprocess(pairs(), True, 2, 3), [5, 6, 0, 7, 1]
    assert listed(joined) == [({"inputs": ids, "targets": [7, 1], "mask": [0, 0, 0, 1, 1]}, ids)]
    assert joined.element_spec[0]["mask"].dtype == tf.int64
    assert len(listed(data.wmt_concat_preprocess(pairs(), False, 2, 3))) == 2


def test_images_are_rescaled_or_flattened():
    example = one(({"image": IMAGE, "id": "x"}, 7))
    for dataset in (
        data.cifar10_no_augmentation_preprocess(example, True),
        data.cifar10_augmentation_preprocess(example, False),
    ):
        ((features, label),) = tfds.as_numpy(dataset)
        np.testing.assert_allclose(features["image"], IMAGE / np.float32(255), 1e-6, strict=True)
        assert label == 7
    flat = data.cifar10_augmentation_flatten_preprocess(example, False)
    ids = [0, 51, 255, 1, 2, 3, 7]
    assert listed(flat) == [({"image": ids, "mask": [0] * 6 + [1]}, ids)]
    assert [x.dtype for x in tf.nest.flatten(flat.element_spec)] == [tf.int64, tf.float32, tf.int64]
    bare = data.downsampled_imagenet_flatten_bare_preprocess(one({"image": IMAGE, "id": 1}), True)
    assert (listed(bare), bare.element_spec["image"].dtype) == ([{"image": ids[:-1]}], tf.int64)


def test_augmentation_gives_every_window_and_its_mirror_image():
    image = np.random.randint(1, 256, (32, 32, 3), np.uint8)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    windows = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    expected = {w[:, ::step].tobytes() for w in windows for step in (1, -1)}
    # Repeating afterwards shows that each pass draws anew.
    dataset = data.cifar10_augmentation_preprocess(one(({"image": image}, 7)).repeat(500), True)
    images = [features["image"] * 255 for features, _ in tfds.as_numpy(dataset.repeat(4))]
    assert {x.round().astype(np.uint8).tobytes() for x in images} == expected

    def flat(seed):
        np.random.seed(seed)
        examples = one(({"image": image}, 7)).repeat(3)
        return listed(data.cifar10_augmentation_flatten_preprocess(examples, True, 0.25))

    assert flat(0) == flat(0) != flat(1)
    for features, ids in flat(0):
        assert bytes(ids[:-1]) in expected
        assert (ids[-1], features["mask"]) == (7, [0.25] * 3072 + [1])


def test_imagenet_takes_squares_of_a_scaled_image():
    image = np.random.randint(0, 256, (8, 11, 3), np.uint8)  # The size that 7 is scaled to.

    def squares(image, training, n):
        dataset = data.imagenet_preprocess(one(({"image": image}, 1)).repeat(n), training, size=7)
        return [np.round(x["image"] * 255).astype(np.uint8) for x, _ in tfds.as_numpy(dataset)]

    np.testing.assert_array_equal(squares(image, False, 1), [image[:7, 2:9]])
    places = itertools.product(range(2), range(5), (1, -1))
    expected = {image[y : y + 7, x : x + 7][:, ::step].tobytes() for y, x, step in places}
    assert {square.tobytes() for square in squares(image, True, 300)} == expected
    grey = np.full((40, 3, 3), 90, np.uint8)
    np.testing.assert_array_equal(squares(grey, False, 1), np.full((1, 7, 7, 3), 90))


def test_c4_gives_code_points_or_pieces(pieces):
    def encoded(text, *arguments):
        dataset = data.c4_preprocess(one(({"text": text}, text)), *arguments)
        assert dataset.element_spec[1] == tf.TensorSpec([None], tf.int64)
        return [[x["inputs"], x["targets"], y] for x, y in listed(dataset)]

    assert encoded("hé", True) == [[[104, 233]] * 3]
    assert encoded("a b z", True, 3, "spc", pieces) == [[[3, 4, 2]] * 3]
    assert encoded("a b z", False, 2, "spc", pieces) == []


def test_texts_are_renamed_encoded_and_then_edited(pieces):
    dataset = data.generic_text_dataset_preprocess_fn(
        one({"en": "a b", "pl": "c", "other": 1}),
        text_preprocess_fns=[rekey(inputs="en", targets="pl")],
        token_preprocess_fns=[data.add_eos_to_output_features],
        spm_path=pieces,
    )
    assert listed(dataset) == [{"inputs": [3, 4], "targets": [5, 1]}]
    assert dataset.element_spec["inputs"] == tf.TensorSpec([None], tf.int32)


@pytest.mark.parametrize("rate", [0, 1])
def test_labels_stay_and_debugging_only_prints(pieces, capfd, rate):
    dataset = data.generic_text_dataset_preprocess_fn(
        one({"inputs": "a h", "targets": 1}), False, None, None, pieces, True, True, rate
    )
    assert listed(dataset) == [{"inputs": [3, 10], "inputs_pretokenized": b"a h", "targets": 1}]
    assert capfd.readouterr().err.count("a h") == 2 * rate


def test_rekey_without_an_old_name_or_a_map():
    example = one({"x": 1})
    assert listed(rekey(inputs=None, targets="x")(example, True)) == [{"inputs": b"", "targets": 1}]
    assert listed(data.get_t5_preprocessor_by_name("rekey")(example, True)) == [{"x": 1}]


def test_squad():
    def posed(answers, **options):
        texts = {"id": "7", "question": "Who's there?", "context": "Ann, a cook.", "title": ""}
        example = one({**texts, "answers": {"text": tf.constant(answers, tf.string)}})
        return listed(data.get_t5_preprocessor_by_name("squad", options)(example, True))[0]

    assert posed(["Ann,", "a\n cook"]) == {
        "inputs": b"question: Who ' s there ? context: Ann , a cook . ",
        "targets": b"Ann , ",
        "id": b"7",
        "question": b"Who ' s there ? ",
        "context": b"Ann , a cook . ",
        "answers": [b"Ann , ", b"a cook"],
    }
    trivia = posed([], include_context=False)
    assert trivia["inputs"] == b"squad trivia question: Who ' s there ? "
    assert trivia["targets"] == b""


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: data.get_t5_preprocessor_by_name("glue"), "no T5 preprocessor 'glue'"),
        (lambda: data.get_t5_preprocessor_by_name("rekey", {"map": {}}), r"only \['key_map'\]"),
        (lambda: rekey(inputs="de")(one({"en": "a"}), True), "no feature 'de'"),
        (lambda: data.generic_text_dataset_preprocess_fn(one({"text": "a"})), "Rename some"),
        (lambda: data.generic_text_dataset_preprocess_fn(one({"inputs": ["a"]})), "several texts"),
        (lambda: data.generic_text_dataset_preprocess_fn(one({"inputs": "a"})), "Give spm_path"),
        (lambda: data.generic_text_dataset_preprocess_fn(pairs()), "features in a dict"),
        (lambda: data.c4_preprocess(pairs(), True, tokenization="spc"), "pad_id=0, eos_id=1"),
        (lambda: data.lm1b_preprocess(one(({"text": "a"}, "a")), True, 9), "To tokenize texts"),
        (lambda: data.wmt_preprocess(one({"inputs": [1]}), True, 9), "as preprocess_fn"),
        (lambda: data.cifar10_augmentation_preprocess(pairs(), True), "no feature 'image'"),
    ],
)
def test_mistakes_get_a_remedy(call, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        call()


def test_chunks_of_a_corpus(store):
    def numbers(start, stop):
        return {"text": " \n".join(map(str, range(start, stop)))}

    folder = store(
        {"text": np.str_}, train=[numbers(0, 0), numbers(0, 50)], test=[numbers(0, 9000)]
    )
    gin.bind_parameter("TFDS.data_dir", folder)

    def chunks(n, *arguments):
        texts = take(data.CorpusToRandomChunks("local", *arguments)(), n)
        return [list(map(int, text.split(b" "))) for (text,) in texts]

    runs = chunks(300, 24)
    assert [*itertools.chain(*runs)][:200] == list(range(50)) * 4
    assert {len(run) for run in runs if run[0] == 0} == set(range(16, 24))
    assert {len(run) for run in chunks(20, 5)} == {5}

    words = [*itertools.chain(*chunks(2000, 512, False))]
    jumps = {pair for pair in itertools.pairwise(words) if pair[1] != pair[0] + 1}
    assert jumps == {(8191, 0), (8999, 0), (8999, 8192)}
    gin.bind_parameter("TFDS.train", False)
    assert max(map(max, chunks(9))) > 50


def test_the_advice_for_tensor2tensor_gives_batches(store, pieces):
    examples = [{"en": "a b", "de": "c"}]
    folder = store({"en": np.str_, "de": np.str_}, train=examples, test=examples)
    with pytest.raises(ValueError, match="wmt14_translate/de-en") as error:
        data.data_streams("t2t_translate_ende_wmt32k")
    config.load_config(
        bindings=[
            *re.findall(r"^    (.*)", str(error.value), re.MULTILINE),
            "data_streams.dataset_name = 'local'",
            f"data_streams.data_dir = {folder!r}",
            "data_streams.shuffle_buffer_size = 1",
            "data_streams.preprocess_fn = @data.wmt_concat_preprocess",
            f"generic_text_dataset_preprocess_fn.spm_path = {pieces!r}",
        ]
    )
    batch = next(data.batcher(data.data_streams, False, batch_size=1).train_stream(1))
    assert [x[0].tolist() for x in batch] == [[3, 4, 1, 0, 5, 1]] * 2 + [[0, 0, 0, 0, 1, 1]]
