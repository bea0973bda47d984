import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stackwise import inspection, models, optimizers, shapes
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


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall("{*}text")]


def test_names_are_escaped_and_equal_blocks_are_drawn_once():
    odd = tl.Fn('<script>&"\0', lambda x: x)
    svg = tl.Serial(odd, [tl.Residual(tl.Dense(3)) for _ in range(5)])._repr_svg_()
    assert [texts(svg).count(x) for x in ('<script>&" ', "5 times", "Dense_3")] == [1, 1, 1]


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
