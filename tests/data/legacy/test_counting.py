import json
import pickle

import pytest

from stackwise import data
from stackwise.checkpoints import CheckpointError
from stackwise.data.legacy.counting import data_counters, load_data_counters, save_data_counters


@pytest.fixture(autouse=True)
def _no_counts():
    data.set_data_counters({})
    yield
    data.set_data_counters({})


def test_a_stream_that_has_started_goes_on_from_restored_counts():
    stream = data.CountAndSkip("a")(range(10))
    assert [next(stream) for _ in range(4)] == [0, 1, 2, 3]
    header = json.dumps(data.get_data_counters())

    data.set_data_counters({})
    restarted = data.CountAndSkip("a")(range(10))
    assert next(restarted) == 0
    data.set_data_counters(json.loads(header))
    assert list(restarted) == [4, 5, 6, 7, 8, 9]
    assert data_counters == {"a": 10}


def test_files_are_those_of_trax(tmp_path):
    (tmp_path / "data_counters0.pkl").write_bytes(
        b"\x80\x04\x95\n\x00\x00\x00\x00\x00\x00\x00}\x94\x8c\x01a\x94K\x05s."
    )
    data.set_data_counters({"other": 1})
    load_data_counters(tmp_path, host_id=3)
    assert data_counters == {"other": 1}
    load_data_counters(tmp_path)
    save_data_counters(tmp_path, host_id=3)
    assert pickle.loads((tmp_path / "data_counters3.pkl").read_bytes()) == {"a": 5}


class Printing:
    def __reduce__(self):
        return print, ("it ran",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps(Printing()), r"builtins\.print"),
        (pickle.dumps({"a": "5"}), "names to integers"),
        (pickle.dumps({"a": 5})[:-3], "does not hold data counters"),
    ],
    ids=["code", "text", "truncated"],
)
def test_other_pickles_are_refused_and_change_nothing(tmp_path, capsys, content, reason):
    (tmp_path / "data_counters0.pkl").write_bytes(content)
    data.set_data_counters({"a": 1})
    with pytest.raises(CheckpointError, match=reason):
        load_data_counters(tmp_path)
    assert (data_counters, capsys.readouterr().out) == ({"a": 1}, "")
