import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stackwise import cli, errors, inspection, models, optimizers, shapes
from stackwise import layers as tl

X = np.random.default_rng(0).standard_normal((2, 3), np.float32)
IDS = shapes.ShapeDtype((2, 8), np.int32)
SMALL = {"d_model": 8, "d_ff": 8}


def test_a_summary_folds_blocks_hides_wrappers_and_shows_the_whole_stack():
    shared = tl.Dense(3)
    blocks = [tl.Residual(tl.Dense(3), tl.Relu()) for _ in range(2)]
    model = tl.Serial(shared, blocks, tl.Branch([], tl.freeze(tl.Dense(1))), shared)
    rows = [re.split(r"  +", line.strip()) for line in str(model.summary(X)).splitlines()]
    wide, narrow = "float32[2,3]", "float32[2,1]"
    assert rows[2:] == [
        ["(inputs)", wide],
        ["0", "Dense_3", wide, "12"],
        ["1-2", "2 times:", "24"],
        ["1", "| Residual", wide, "12"],
        ["1.0.1.1.0", "|", "Dense_3", wide, "12"],
        ["1.0.1.1.1.1", "|", "Relu", wide],
        ["3", "Branch (frozen)", f"{wide} {narrow}", "4"],
        ["3.1.0", "(unchanged)", wide],
        ["3.1.1", "Dense_1 (frozen)", narrow, "4"],
        ["0", "Dense_3 (shared)", f"{wide} {narrow}"],
        [""],
        ["40 weights, of which 36 are trained."],
    ]
    assert list(tl.find_layers(model, "3.1.1")) == ["Serial/3.Branch/1.Parallel/1.Dense_1"]


def test_a_summary_makes_no_weights():
    model = tl.Serial(tl.Embedding(10**6, 10**6), tl.Dense(10**6))
    assert model.summary(IDS).n_weights == 2 * 10**12 + 10**6
    assert model.weights == ((), ())


class Picky(tl.Layer):
    def init_weights_and_state(self, input_signature):
        raise ValueError("Only its init minds.")

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: tl.Residual(tl.Dense(4)), ["Residual (fails)", "Dense_4 float32[2,4] 16"]),
        (
            lambda: tl.Branch([], tl.LSTM(2)),
            ["Branch (fails)", "(unchanged) float32[2,3]", "LSTM_2 (fails)"],
        ),
        (lambda: tl.Remat(tl.GRU(2)), ["Remat (fails)", "GRU_2 (fails)"]),
        (Picky, ["Picky (fails)"]),
        (tl.Add, []),  # It lacks an input, and so is never called.
    ],
)
def test_a_summary_prints_the_rows_up_to_an_error_and_then_raises_it(make, rows, capsys):
    model = tl.Serial(tl.Dense(3), make(), tl.Relu())
    with pytest.raises(errors.LayerError) as from_init:
        model.init(shapes.signature(X))
    with pytest.raises(errors.LayerError) as from_summary:
        model.summary(X)
    assert str(from_summary.value) == str(from_init.value)
    assert type(from_summary.value.__cause__) is type(from_init.value.__cause__)
    printed = [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()]
    assert printed[3:] == ["Dense_3 float32[2,3] 12", *rows, ""]
    drawn = texts(inspection.diagram(model, input_signature=X))
    assert any(from_init.value.path in text for text in drawn)


def test_the_command_prints_the_rows_and_then_the_error(capsys):
    assert cli.main(["summary", "quickstart", "--gin", "TransformerLM.max_len = 2"]) == 1
    out, err = capsys.readouterr()
    assert out.split()[-2:] == ["PositionalEncoding", "(fails)"]
    assert "beyond max_len=2" in err


STOCK = {
    "Transformer": lambda: models.Transformer(9, n_heads=2, **SMALL),
    "ReformerLM": lambda: models.ReformerLM(9, n_layers=2, n_heads=2, **SMALL),
    "GPT2": lambda: tl.with_lora(models.GPT2(9, n_layers=2, n_heads=2, **SMALL)),
    "RNNLM": lambda: models.RNNLM(9, 8),
    "LSTMSeq2SeqAttn": lambda: models.LSTMSeq2SeqAttn(9, 9, 8),
    "Skipping": lambda: models.SkippingTransformerLM(9, n_layers=2, n_heads=2, **SMALL),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_models_are_counted_and_drawn(name):
    model = STOCK[name]()
    signature = IDS if model.n_in == 1 else (IDS, IDS)
    weights, _ = model.weights_and_state_signature(signature)
    assert model.summary(signature).n_weights == sum(
        np.prod(w.shape) for w in jax.tree.leaves(weights)
    )
    for svg in (model._repr_svg_(), inspection.diagram(model, expand="*")):
        assert any(text.startswith("Embedding_9") for text in texts(svg))


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_stock_models_are_drawn_with_shapes(name):
    model = STOCK[name]()
    signature = IDS if model.n_in == 1 else (IDS, IDS)
    svg = inspection.diagram(model, expand="*", input_signature=signature)
    assert "float32[2,8,9]" in texts(svg)


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall("{*}text")]


def test_names_are_escaped_and_equal_blocks_are_drawn_once():
    odd = tl.Fn('<script>&"\0', lambda x: x)
    svg = tl.Serial(odd, [tl.Residual(tl.Dense(3)) for _ in range(5)])._repr_svg_()
    assert [texts(svg).count(x) for x in ('<script>&" ', "5 times", "Dense_3")] == [1, 1, 1]


def test_a_wire_shows_its_shape_where_that_changes():
    model = tl.Serial(tl.Dense(4), tl.Relu(), tl.Scan(tl.Dense(5), n_carry=0), tl.Sum(0))
    assert not any("[" in text for text in texts(model._repr_svg_()))
    model.init(shapes.signature(X))
    assert " ".join(texts(inspection.diagram(model, expand=tl.Scan))).startswith(
        "float32[2,3] Dense_4 float32[2,4] Relu "
        "Scan float32[4] Dense_5 float32[5] float32[2,5] Sum float32[5]"
    )


def test_blocks_with_other_shapes_are_not_drawn_as_one():
    halve = tl.Fn("Halve", lambda x: x[:, ::2])
    model = tl.Serial([tl.Serial(halve, name="Stage") for _ in range(2)])
    assert "2 times" in texts(inspection.diagram(model))
    shaped = texts(inspection.diagram(model, input_signature=IDS))
    assert shaped[:5] == ["int32[2,8]", "Stage", "int32[2,4]", "Stage", "int32[2,2]"]


@pytest.mark.parametrize("signature", [None, (IDS, IDS)])
def test_layers_with_the_same_weights_bear_the_same_number(signature):
    def marks(*layers):
        svg = inspection.diagram(tl.Serial(layers), input_signature=signature)
        return [text for text in texts(svg) if "shared" in text or "times" in text]

    def tower():
        return tl.Serial(tl.Embedding(9, 3), [tl.Residual(tl.Dense(3), relu) for _ in range(2)])

    relu = tl.Relu()  # It has no weights, so it gets no number.
    one, table, block = tower(), tl.Embedding(9, 3), tl.Residual(tl.Dense(9))
    assert marks(tl.Parallel(one, one)) == ["Serial (shared #1)", "2 times"] * 2
    assert marks(tl.Parallel(one, tower())) == ["2 times"] * 2
    assert marks(table, tl.TiedLogits(table), block, block, tl.Residual(tl.Dense(9))) == [
        "Embedding_9_3 (shared #1)",
        "TiedLogits (shared #1)",
        "2 times",
        "Residual (shared #2)",
    ]


def test_wires_lead_where_select_sends_the_items():
    elements = ElementTree.fromstring(tl.Serial(tl.Select([2, 0, 0]), tl.Dense(1))._repr_svg_())
    numbers = [x.get("fill") for x in elements.findall("{*}text") if x.text.isdigit()]
    inputs, outputs = numbers[:3], numbers[3:]
    assert [inputs.index(colour) for colour in outputs] == [2, 0, 0]
    assert len(elements.findall("{*}circle")) == 1


def test_outputs_are_captured_also_inside_transformations():
    dense, add = tl.Dense(3), tl.Fn("Sum", lambda x, total: (x + total, x + total), n_out=2)
    model = tl.Serial(tl.Remat([dense, tl.Relu()]), tl.Branch([], tl.Sum(0)), tl.Scan(add))
    model.init(shapes.signature(X))
    outputs, found = inspection.capture(model, X, ["*Dense_3", "*Scan/0.Sum"])
    before, steps = found.values()
    assert_allclose(before, dense(X), atol=1e-6)
    assert_allclose([y for y, _ in steps], outputs[0], atol=1e-6)


@pytest.mark.full_compilation
def test_the_compiled_step_names_each_layer_for_the_profiler():
    model = tl.Serial(tl.Residual(tl.Dense(3)), tl.Sum(None))
    model.init(shapes.signature(X))
    program = optimizers.Trainer(model, optimizers.SGD()).lower(X).compile().as_text()
    assert "Serial/0.Residual/0.Branch/1.Parallel/1.Dense_3" in program
