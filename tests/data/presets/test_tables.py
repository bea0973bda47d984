import datetime
import json

import numpy as np
import pytest
from data.helpers import all_eval_rows, fitted_and_encoded, written
from numpy.testing import assert_allclose, assert_equal

from stackwise import data
from stackwise.data.fields.features.dates import DateFeatures
from stackwise.data.fields.features.kinds import infer_kind
from stackwise.data.fields.features.numbers import NumberFeatures
from stackwise.data.fields.features.vocabularies import CategoryFeatures, SetFeatures
from stackwise.data.presets.targets import infer_task, task_of
from stackwise.data.readers.numbers import NumberParser
from stackwise.data.run_files import RunFiles
from stackwise.errors import CheckpointError

ROWS = [
    {
        "id": i + 1,
        "price": None if i % 7 == 0 else 1000.5 + i**3,
        "colour": ["red", "green", "blue"][i % 3],
        "sold": i % 4 == 0,
        "day": str(datetime.date(2024, 1, 1) + datetime.timedelta(i)),
        "tags": ["a|b", "b|c", "c|a", "a", ""][i % 5],
        "note": f"item number {i} is fine",
        "shop": "only",
        "key": f"K-{i * 7919:x}",
        "label": "ab"[i % 2],
    }
    for i in range(40)
]


def as_csv(rows, delimiter=",", header=True):
    lines = [list(rows[0])] if header else []
    lines += [["" if x is None else str(x) for x in row.values()] for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def features(trained, source, **options):
    with RunFiles(dict(trained.files.texts), "prediction").in_use():
        return all_eval_rows(data.table_inputs(source, **options))[0]


@pytest.fixture(scope="module")
def trained():
    return data.table_inputs(ROWS, seed=0)


def test_kinds_are_inferred_and_shown(trained):
    assert trained.files.value("kinds.json")["kinds"] == {
        "id": "ignore:it is an identifier",
        "price": "number",
        "colour": "category",
        "sold": "boolean",
        "day": "date",
        "tags": "set",
        "note": "text",
        "shop": "ignore:it has only one value",
        "key": "ignore:it is an identifier",
    }
    lines = [" ".join(line.split()) for line in trained.examples.describe().splitlines()]
    assert "colour category 3 values" in lines
    assert "id left out it is an identifier" in lines
    assert "label target: category 2 labels: 'a', 'b'" in lines


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1", "NA", " 2.5e3", "?"], "number"),
        (["$1,200.50", "$3"], "number"),
        (["12%", "7.5 %"], "number"),
        (["02134", "90210"], "category"),
        ([20240131, 20240201], "date:%Y%m%d"),
        (["Yes", "no", ""], "boolean"),
        (["31/01/2024", "01/02/2024"], "date:%d/%m/%Y"),
        (["2024-01-31T10:00:00Z", datetime.date(2024, 2, 1)], "date"),
        (["Smith, John", "Jones, Mary", "Smith, Mary"] * 9, "category"),
        ([["a", "b"], []], "set"),
        ([[0.5, 1.0], [1.5, 2.0]], "vector"),
        (["a.png", "b/c.JPG"], "image"),
        (["", None], "ignore:it is empty"),
    ],
)
def test_the_kind_of_a_column(cells, kind):
    assert infer_kind("x", cells) == kind


def test_dates_that_read_both_ways_are_refused_until_the_format_is_given():
    rows = [{"day": f"0{1 + i % 3}/0{1 + i % 5}/2024", "label": i % 2} for i in range(30)]
    with pytest.raises(ValueError, match="--kind 'day=date:%d/%m/%Y' or"):
        data.table_inputs(rows)
    inputs = data.table_inputs(rows, kinds={"Day": "date:%d/%m/%Y"})
    assert_equal(
        features(inputs, [{"day": "02/03/2024"}]), features(inputs, [{"day": "2024-03-02"}])
    )


@pytest.mark.parametrize(
    ("cells", "in_a_table", "elsewhere"),
    [
        (["a", "b"], "classification", "classification"),
        (["1", "2.0", "3"], "classification", "classification"),
        (["0.5", "1"], "regression", "classification"),
        (range(77), "regression", "classification"),
        (np.arange(77) / 7 + 0.01, "regression", "regression"),
        ([["a"], ["a", "b"]], "multilabel", "multilabel"),
        (["a;b", "b;c", "c;a", "a"], "multilabel", "classification"),
    ],
)
def test_the_task_of_a_label(cells, in_a_table, elsewhere):
    assert [infer_task(list(cells), x) for x in (True, False)] == [in_a_table, elsewhere]


def test_a_number_has_its_scaled_value_its_bins_and_whether_it_is_missing():
    field = NumberFeatures("x", NumberParser(), 2)
    got = fitted_and_encoded(field, ["0", "10", "1000", "n/a"])
    spread = np.ptp(np.quantile([0, 10, 1000], [0.16, 0.84])) / 2
    expected = [
        [np.arcsinh(-10 / spread), -0.5, -0.5, 0],
        [0, 0.5, -0.5, 0],
        [np.arcsinh(990 / spread), 0.5, 0.5, 0],
        [0, 0.5, -0.5, 1],
    ]
    assert_allclose(got, expected, rtol=1e-6)


def test_large_numbers_keep_their_small_differences():
    got = fitted_and_encoded(NumberFeatures("x", NumberParser(), 4), 10**12 + np.arange(5))
    assert (np.diff(got[:, 0]) > 0.3).all()


def test_a_date_has_the_same_waves_a_week_later():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in range(30)]
    waves = fitted_and_encoded(DateFeatures("x", None, 2), days)[:, -6:]
    assert_allclose(waves[7:], waves[:-7], atol=1e-5)
    assert np.linalg.matrix_rank(waves[:7], tol=1e-3) == 6


def test_rare_and_unseen_categories_set_no_feature():
    field = CategoryFeatures("x")
    got = fitted_and_encoded(field, ["A", "a ", "\uff41", *"bbbb", *"cdefghijkl"])
    assert_equal(got[[0, 1, 3, 7]], [[0, 1], [0, 1], [1, 0], [0, 0]])
    assert_equal(fitted_and_encoded(SetFeatures("x"), ["a|b", ["B"], ""]), [[1, 1], [1, 0], [0, 0]])


def test_an_unseen_category_is_named(trained):
    with pytest.warns(UserWarning, match="'colour' holds 'pink', unlike the training rows"):
        features(trained, [ROWS[1] | {"colour": "pink"}])


def test_a_missing_number_is_named_if_training_had_none():
    inputs = data.table_inputs([row for row in ROWS if row["price"]])
    with pytest.warns(UserWarning, match="'price' has missing values, unlike the training rows"):
        features(inputs, ROWS)


@pytest.mark.parametrize(("factor", "n_rows"), [(1e-6, 20), (1e3, 1)])
def test_numbers_in_another_unit_are_named(trained, factor, n_rows):
    rows = [row | {"price": row["price"] * factor} for row in ROWS if row["price"]]
    with pytest.warns(UserWarning, match="'price' holds mostly .* Is it in the same unit"):
        features(trained, rows[:n_rows])


def test_sources_that_would_be_misread_are_named(trained, tmp_path):
    with pytest.raises(ValueError, match="A dict is one row"):
        features(trained, {name: [row[name] for row in ROWS] for name in ROWS[0]})
    rows = [{k: x for k, x in row.items() if k != "label"} for row in ROWS]
    with pytest.warns(UserWarning, match="one cell fewer than the run's"):
        features(trained, written(tmp_path, "a.csv", as_csv(rows, header=False)), header=False)


def test_held_out_rows_have_no_say_in_the_features():
    held_out = [*ROWS, ROWS[1] | {"price": 1e9}]
    with_them, without = (data.table_inputs(ROWS, eval_source=x) for x in (held_out, ROWS))
    assert with_them.files.texts == without.files.texts


def test_every_form_of_a_table_gives_the_same_features(trained, tmp_path):
    expected = features(trained, ROWS)
    german = [
        row | {"price": f"{row['price']:_}".replace(".", ",").replace("_", ".")}
        if row["price"]
        else row
        for row in ROWS
    ]
    unlabelled = [{k: x for k, x in row.items() if k != "label"} for row in ROWS]
    shuffled = [{k.upper(): row[k] for k in sorted(row)} for row in unlabelled]
    for source in [
        written(tmp_path, "a.csv", as_csv(ROWS)),
        written(tmp_path, "b.csv", as_csv(german, ";")),
        written(tmp_path, "c.tsv", as_csv(shuffled, "\t")),
        written(tmp_path, "d.jsonl", "\n".join(map(json.dumps, ROWS))),
        pytest.importorskip("pandas").DataFrame(ROWS),
    ]:
        assert_equal(features(trained, source), expected)
    assert_equal(features(trained, [ROWS[3]]), expected[3:4])


def test_without_a_header_the_label_may_be_left_out_of_any_place(tmp_path):
    rows = [{"a": i, "label": i % 2, "b": i * i % 7} for i in range(0, 90, 3)]
    full = written(tmp_path, "a.csv", as_csv(rows, header=False))
    options = {"label_column": "2", "header": False}
    inputs = data.table_inputs(full, **options)
    bare = written(tmp_path, "b.csv", "3,2\n6,1\n")
    assert_equal(features(inputs, bare, **options), features(inputs, full, **options)[1:3])
    with pytest.raises(ValueError, match="needs the run's 3 columns"):
        features(inputs, written(tmp_path, "c.csv", "1,2,3,4\n"), **options)


def test_only_a_key_that_training_rows_lacked_may_be_left_out(trained):
    sparse = [{k: x for k, x in row.items() if x is not None} for row in ROWS]
    inputs = data.table_inputs(sparse)
    assert_equal(features(inputs, sparse), features(inputs, ROWS))
    with pytest.raises(ValueError, match="there is no column 'price'"):
        features(trained, sparse)


def test_kinds_and_the_task_can_be_overridden():
    kinds = {"ID": "number", "price": "ignore"}
    inputs = data.table_inputs(ROWS, label_column="sold", kinds=kinds, task="regression")
    saved = inputs.files.value("kinds.json")["kinds"]
    assert (saved["id"], saved["price"], task_of(inputs.files)) == (
        "number",
        "ignore",
        "regression",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"price": "money"}}, "must be one of"),
        ({"kinds": {"cost": "number"}}, "there is no column 'cost'"),
        ({"kinds": {"colour": "number"}}, "example 0: 'colour' holds 'red'"),
        ({"input_columns": ["label"]}, "is the label"),
        ({"label_column": "price"}, "example 0: 'price' holds"),
        ({"input_columns": "price", "kinds": {"price": "ignore"}}, "is left as an input"),
        ({"task": "ranking"}, "task must be one of"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        data.table_inputs(ROWS, **options)


def test_a_run_keeps_to_its_kinds_its_columns_and_its_task(trained):
    with pytest.raises(ValueError, match="reads 'price' as number"):
        features(trained, ROWS, kinds={"price": "category"})
    with pytest.raises(CheckpointError, match="would misread 'price'"):
        features(trained, ROWS, input_columns=["price"])
    with pytest.raises(ValueError, match="one of classification"):
        features(trained, ROWS, task="regression")


def test_sizes_for_a_config(trained):
    n_rows = len(trained.examples.training)
    with data.table_inputs(ROWS, batch_size=10).files.in_use():
        assert (data.n_outputs(), data.n_images(), data.n_steps(10)) == (2, 0, n_rows)
        assert (data.n_steps(1, at_least=50), data.n_steps(99, at_most=7)) == (50, 7)
        assert data.n_steps(1, at_least=50, share=0.05) == 3
    with pytest.raises(ValueError, match="only for inputs that read rows"):
        data.n_steps(1)
