import gzip
import io
import itertools

import numpy as np
import pytest
from data.helpers import all_eval_rows, written
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import data

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 4, 5), np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 3


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["idx", "idx.gz", "npy", "npy.gz", "npz", "npz.gz"])
def test_array_files_give_their_own_test_set(kind, tmp_path):
    parts = {
        "train-images": IMAGES[:7],
        "train-labels": LABELS[:7],
        "t10k-images": np.asfortranarray(IMAGES[7:]),
        "t10k-labels": LABELS[7:],
    }
    np.savez_compressed(archive := io.BytesIO(), **parts)
    files = {
        "idx": {f"{name}-idx{x.ndim}-ubyte": idx(x) for name, x in parts.items()},
        "npy": {f"{name}.npy": npy(x) for name, x in parts.items()},
        "npz": {"all.npz": archive.getvalue()},
    }[kind[:3]]
    for name, content in files.items():
        written(tmp_path, name + kind[3:], gzip.compress(content) if kind[3:] else content)
    inputs = data.array_inputs(tmp_path, batch_size=2)
    x, y, _ = all_eval_rows(inputs)
    assert_allclose(x[..., 0] * 255, IMAGES[7:], atol=1e-4)
    assert_array_equal(y, LABELS[7:])
    seen = np.concatenate([x for x, _, _ in itertools.islice(inputs.train_stream(1), 7)])
    assert sorted(np.rint(seen[:, 0, 0, 0] * 255)) == sorted(2 * IMAGES[:7, 0, 0].tolist())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"x.npy": npy(IMAGES)[:-1], "y.npy": npy(LABELS)},
            "x.npy cannot be read.* 200 bytes, not 199",
        ),
        ({"x.npy": npy(np.array([{}])), "y.npy": npy(LABELS)}, "Python objects"),
        ({"x.npy": npy(IMAGES), "y.npy": npy(LABELS[1:])}, "a row per example"),
        ({"a.npy": npy(IMAGES), "b.npy": npy(LABELS)}, "cannot tell which array is 'x'"),
        ({"x.npy": npy([[1.0], [np.nan]]), "y.npy": npy([0, 1])}, "row 1: 'inputs'"),
    ],
    ids=range(5),
)
def test_unusable_arrays_are_refused(files, message, tmp_path):
    for name, content in files.items():
        written(tmp_path, name, content)
    with pytest.raises(ValueError, match=message):
        data.array_inputs(tmp_path)
