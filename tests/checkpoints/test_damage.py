import contextlib
import gzip
import io
import pickle
import re
import shutil
import struct
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

from stackwise import data, models, shapes
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError
from stackwise.checkpoints.formats import read_checkpoint

X = np.ones((2, 3), np.float32)
FROM_TRAX = Path(__file__).parents[1] / "fixtures" / "trax" / "checkpoints" / "mlp"


@st.composite
def mutations(draw):
    """Returns a function that overwrites, inserts or deletes some bytes, or cuts off the end."""
    place, n_removed = (
        draw(st.floats(0, 1, exclude_max=True)),
        draw(st.sampled_from([0, 1, 1, 4, 10**6])),
    )
    new = draw(
        st.binary(max_size=4) | st.text("0123456789-[]{}\"'\n_\\;", max_size=4).map(str.encode)
    )

    def mutate(content):
        i = int(place * len(content))
        return content[:i] + new + content[i + n_removed :]

    return mutate


def make_model():
    return tl.Serial(tl.Dense(4), tl.BatchNorm(axis=0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damage")


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl.gz"])
@given(mutate=mutations())
def test_a_mutated_checkpoint_is_refused_or_holds_the_same(folder, name, mutate):
    model, twin, path = make_model(), make_model(), folder / name
    model.init(shapes.signature(X))
    model.save_to_file(path)
    path.write_bytes(mutate(path.read_bytes()))
    try:
        twin.init_from_file(path)
    except CheckpointError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert_equal(*jax.device_get([(x.weights, x.state) for x in (twin, model)]))


@pytest.mark.filterwarnings("ignore:Reading `.npy`")  # NumPy takes a bad header for Python 2's.
@pytest.mark.parametrize("name", ["model.pkl.gz", "model.weights.npy.gz"])
@given(mutate=mutations())
def test_traxs_files_mutated_inside_their_gzip_give_only_our_error(folder, name, mutate):
    shutil.copytree(FROM_TRAX, folder / "trax", dirs_exist_ok=True)
    path = folder / "trax" / name
    path.write_bytes(gzip.compress(mutate(gzip.decompress(path.read_bytes()))))
    with contextlib.suppress(CheckpointError):
        assert isinstance(read_checkpoint(path.with_name("model.pkl.gz")).weights, list)


def test_every_altered_byte_is_detected(tmp_path):
    model, path = models.MLP((2,)), tmp_path / "model.safetensors"
    model.init(shapes.signature(X))
    model.save_to_file(path)
    content = path.read_bytes()
    for i in range(len(content)):
        path.write_bytes(content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :])
        with pytest.raises(CheckpointError, match=r"model\.safetensors"):
            read_checkpoint(path)


@pytest.fixture(scope="module")
def vocabularies(folder):
    texts = ["the cat sat on the mat", "a cat; a_hat \\ é"] * 5
    data.build_subword_vocab(texts, folder / "subword", target_size=60)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat ##s"
    files = {
        "subword": (folder / "subword").read_bytes(),
        "bert": words.replace(" ", "\n").encode(),
    }
    with contextlib.suppress(ImportError):
        import sentencepiece

        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=20, minloglevel=2,
            normalization_rule_name="identity",
        )  # fmt: skip
        files["sentencepiece"] = model.getvalue()
    return files


@pytest.mark.parametrize("kind", ["subword", "bert", "sentencepiece"])
@given(mutate=mutations())
def test_a_mutated_vocabulary_works_or_gives_our_error(folder, vocabularies, kind, mutate):
    if kind not in vocabularies:
        pytest.skip("needs sentencepiece")
    options = {"vocab_type": kind, "vocab_file": folder / "mutated"}
    (folder / "mutated").write_bytes(mutate(vocabularies[kind]))
    try:
        ids = next(data.tokenize(["the cats é ☃"], **options))
        assert all(ids < data.vocab_size(**options))
        assert isinstance(data.detokenize(ids, **options), str)
    except UnicodeWarning as warning:
        assert re.search(r"mutated.*: the file is not UTF-8", str(warning))  # noqa: PT017
    except ValueError as error:
        assert (type(error), "vocab" in str(error) or "mutated" in str(error)) == (ValueError, True)  # noqa: PT017


def zeros_in_gzip(n_mebibytes):
    packer = zlib.compressobj(wbits=31)
    member = packer.compress(bytes(2**24)) + packer.flush()
    return member * (n_mebibytes // 16)


def nested_a_billion_times():
    value = [0]
    for _ in range(9):
        value = [value] * 10
    return {"flat_weights": [], "slots": value}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: struct.pack("<Q", 2**40) + b"{}", "header too large"),
        (lambda: zeros_in_gzip(4096), "unpacks to more than"),
        (lambda: gzip.compress(b"N" * 10**7 + b"."), "more than 1,000,000 objects"),
        (lambda: gzip.compress(b"Nr\xff\xff\xff\x7f."), "more than 1,000,000 objects"),
        (lambda: gzip.compress(pickle.dumps(nested_a_billion_times())), "1,000,000 objects"),
        (lambda: gzip.compress(b"\x80\x04\x8e" + struct.pack("<Q", 2**50)), "damaged"),
    ],
)
def test_bombs_are_refused(tmp_path, content, message):
    (tmp_path / "bomb").write_bytes(content())
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(tmp_path / "bomb")


def test_an_array_that_announces_a_huge_shape_is_refused(tmp_path):
    shutil.copytree(FROM_TRAX, tmp_path, dirs_exist_ok=True)
    with gzip.open(tmp_path / "model.weights.npy.gz", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**45,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(CheckpointError, match=r"weights\.npy\.gz is damaged"):
        read_checkpoint(tmp_path / "model.pkl.gz")
