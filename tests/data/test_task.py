import gin
import numpy as np
import pytest
from data.helpers import all_eval_rows, take, written
from numpy.testing import assert_equal

from stackwise import data
from stackwise.data.fields import ArrayField, NumberField, TextField
from stackwise.data.run_files import RunFiles
from stackwise.data.task import Task, read_task

EXAMPLES = [([float(i)], i % 2) for i in range(10)]


def test_each_input_field_gives_an_array_and_one_may_take_the_other_columns(tmp_path):
    pytest.importorskip("tokenizers")
    table = written(tmp_path, "a.csv", "a,name,price,b\n1,x,5,2\n3,y,6,4\n")
    text = TextField("name", length=8, vocab_size=257)
    task = Task([text, ArrayField([])], NumberField("price"))
    inputs = read_task(task, table, eval_source=table)
    ids, numbers, prices, weights = all_eval_rows(inputs)
    assert text.decode(ids) == [{"prediction": "x"}, {"prediction": "y"}]
    assert_equal([numbers, prices, weights], [[[1, 2], [3, 4]], [[5], [6]], [[1], [1]]])
    assert (inputs.tokenizer, inputs.files.value("columns.json")) == (text.tokenizer, ["a", "b"])


def test_the_position_is_that_of_the_shuffled_rows():
    inputs = data.array_inputs(EXAMPLES[:8], eval_source=EXAMPLES[8:], batch_size=3, seed=7)
    stream = inputs.train_stream(1)
    take(stream, 3)
    position = stream.get_state()
    assert (position.pop("fingerprint")["n_training"], list(position.pop("files"))) == (
        8,
        ["columns.json", "labels.json"],
    )
    assert position == {
        "kind": "a sequence of 8, shuffled, in 1 part(s)",
        "held": {"seed": 7, "pass": 1, "index": 1},
        "sources": [],
    }


def test_gin_bindings_of_the_stages_do_not_reach_the_reader():
    def batches():
        return take(data.array_inputs(EXAMPLES, batch_size=3, seed=0).train_stream(1), 3)

    expected = batches()
    gin.parse_config("FromSequence.shuffle = False\nFromSequence.seed = 5")
    assert_equal(batches(), expected)


def test_prediction_has_no_labels_and_keeps_the_cells(tmp_path):
    table = written(tmp_path, "a.csv", "id,x\nfirst,1.5\n")
    texts = {"labels.json": '["a", "b"]', "columns.json": '["x"]'}
    with RunFiles(texts, "prediction").in_use():
        inputs = data.array_inputs(table)
    assert_equal(list(inputs.eval_stream(1)), [(np.float32([[1.5]]),)])
    assert list(inputs.examples.cells) == [{"id": "first", "x": "1.5"}]


def test_only_training_fits_a_field():
    reopened = RunFiles({"columns.json": '["inputs"]'}, "evaluation")
    with reopened.in_use(), pytest.raises(FileNotFoundError, match=r"lacks its labels\.json"):
        data.array_inputs(EXAMPLES)
