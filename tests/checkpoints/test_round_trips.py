"""Whatever can be saved can be loaded."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_equal

from stackwise import shapes
from stackwise.checkpoints import array_streams, formats, limits
from stackwise.checkpoints.packing import pack, unpack
from stackwise.checkpoints.record import Record, signature_to_json
from stackwise.compat import old_functions


@pytest.fixture(params=formats.SUFFIXES)
def saved_and_loaded(request, tmp_path):
    def round_trip(record):
        formats.write_checkpoint(tmp_path / f"a{request.param}", record)
        return formats.read_checkpoint(tmp_path / f"a{request.param}")

    return round_trip


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_floats_of_8_bits(saved_and_loaded, dtype):
    tree = (np.array([[0.5, -2]], dtype), np.ones(2, np.float32))
    small, other = saved_and_loaded(Record({"state/0": tree}, {})).trees["state/0"]
    assert (small.dtype, small.tolist(), other.tolist()) == (dtype, [[0.5, -2]], [1, 1])


def test_keys_that_are_spelt_alike_or_nested(saved_and_loaded):
    tree = {1: 1, "1": 2, "a/b": 3, "a": {"b": 4}, (1, (2, 3)): 5}
    assert saved_and_loaded(Record({"state/0": tree}, {})).trees["state/0"] == tree


def test_a_signature_with_strings_or_an_open_size(saved_and_loaded):
    signature = (shapes.ShapeDtype((None, 2)), shapes.signature(np.array(["text"])))
    record = Record({}, {"input_signature": signature_to_json(signature)})
    assert saved_and_loaded(record).input_signature == signature


def test_a_position_that_holds_structured_arrays():
    array = np.array([(1, [2, 3])], [("a", "f4"), ("b", "i2", (2,))])
    found = unpack(pack([array, array[0]]))
    assert [(x.dtype, x.tobytes()) for x in found] == [(array.dtype, array.tobytes())] * 2


def test_a_file_that_would_unpack_to_too_much_is_stored_uncompressed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_max_bytes", lambda size: 100 * size)  # Without their floors.
    monkeypatch.setattr(limits, "_max_objects", lambda size: 4 * size)
    array_streams.np_to_file(iter([np.zeros(10**5)]), tmp_path / "a.gz", compresslevel=6)
    assert_equal(array_streams.np_from_file(tmp_path / "a.gz"), [np.zeros(10**5)])
    old_functions.pickle_to_file([0] * 2000, tmp_path / "b.gz", gzip=True)
    assert old_functions.unpickle_from_file(tmp_path / "b.gz", gzip=True) == [0] * 2000
