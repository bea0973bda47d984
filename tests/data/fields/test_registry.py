import datetime

import numpy as np
import pytest
from data.helpers import all_eval_rows, written

from stackwise.data.fields import CategoryField, Field, register_field
from stackwise.data.run_files import RunFiles
from stackwise.data.task import Task, read_task

PARCELS = (
    "sent,due/late,arrived\n2020-01-03,2020-02-01,2020-01-09\n2020-01-01,2020-02-03,2020-01-05\n"
)


class DateField(Field):
    """Encodes a date as the days since the earliest one in training."""

    file_name = "date-{column}.json"

    def parse(self, row):
        return datetime.date.fromisoformat(row.cells[self.columns[0]])

    def fit(self, values):
        return min(values).isoformat()

    def load(self, learned):
        self.earliest = datetime.date.fromisoformat(learned)

    def encode(self, values):
        return np.float32([(date - self.earliest).days for date in values])

    def decode(self, outputs):
        return [{"prediction": str(self.earliest + datetime.timedelta(int(x)))} for x in outputs]


@pytest.fixture
def _registered(monkeypatch):
    monkeypatch.setattr("stackwise.data.fields.registry._kinds", [])
    register_field(DateField)


def parcel_task():
    return Task([DateField("sent"), DateField("due/late")], DateField("arrived"))


@pytest.mark.usefixtures("_registered")
def test_a_new_field_reads_a_table_and_a_reopened_run_has_what_it_learned(tmp_path):
    table = written(tmp_path, "a.csv", PARCELS)
    inputs = read_task(parcel_task(), table, eval_source=table)
    assert [x.tolist() for x in all_eval_rows(inputs)] == [[2, 0], [0, 2], [4, 0], [1, 1]]
    inputs.save_to(tmp_path / "run")
    written(tmp_path / "run", "notes.json", "Not of any field.")

    files = RunFiles.saved_in(tmp_path / "run")
    assert list(files.texts) == ["date-arrived.json", "date-due%2Flate.json", "date-sent.json"]
    files.purpose = "prediction"
    new_table = written(tmp_path, "b.csv", "sent,due/late\n2020-01-11,2020-02-06\n")
    with files.in_use():
        inputs = read_task(parcel_task(), new_table)
    assert [x.tolist() for x in all_eval_rows(inputs)] == [[10], [5]]
    assert inputs.decode([3]) == [{"prediction": "2020-01-08"}]


def test_a_field_whose_file_would_not_be_read_back_is_refused():
    with pytest.raises(TypeError, match="DateField is not a registered field"):
        parcel_task()


def test_two_fields_may_not_save_the_same_file():
    with pytest.raises(ValueError, match=r"both save labels\.json"):
        Task([CategoryField("colour")], CategoryField("label"))
