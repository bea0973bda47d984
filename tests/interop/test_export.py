from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from helpers import initialised, run_python
from numpy.testing import assert_allclose

from stackwise import interop, models, shapes
from stackwise import layers as tl
from stackwise.fastmath.settings import optimizations_are_on

pytest.importorskip("flatbuffers")

RNG = np.random.default_rng(0)
IDS, IMAGES = RNG.integers(1, 9, (5, 8), np.int32), RNG.random((5, 8, 8, 3), np.float32)
SMALL = {"d_model": 8, "d_ff": 8, "n_heads": 2}
LOADER = """
import sys, jax, numpy as np
sys.modules["stackwise"] = None
model = jax.export.deserialize(bytearray(open("model", "rb").read()))
np.save("logits", model.call(*np.load("inputs.npy"))[0])
"""


def test_a_process_without_stackwise_runs_a_model_of_two_inputs(tmp_path):
    model = models.Transformer(9, n_encoder_layers=1, n_decoder_layers=1, **SMALL)
    model.init(shapes.signature((IDS[:2], IDS[:2])))
    interop.export(model, tmp_path / "model")
    np.save(tmp_path / "inputs", [IDS, IDS[::-1]])
    run_python("-c", LOADER, cwd=tmp_path)
    expected, _ = model.with_mode("eval")((IDS, IDS[::-1]))
    assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: models.MLP((4, 2)), IMAGES),
        (lambda: models.WideResnet(n_blocks=1), RNG.random((5, 32, 32, 3), np.float32)),
        (lambda: tl.Serial(tl.Conv(2, (3, 3)), tl.MaxPool(), tl.AvgPool(), tl.Flatten()), IMAGES),
        (lambda: models.TransformerLM(9, n_layers=1, **SMALL), IDS),
        (lambda: models.TransformerEncoder(9, n_layers=1, **SMALL), IDS),
        (
            lambda: models.ReformerLM(
                9, n_layers=1, d_attention_key=4, d_attention_value=4, **SMALL
            ),
            IDS,
        ),
        (lambda: models.GPT2(9, n_layers=1, **SMALL), IDS),
        (lambda: models.Llama(9, n_layers=1, n_kv_heads=1, **SMALL), IDS),
        (lambda: models.RNNLM(9, 8), IDS),
        (lambda: models.GRULM(9, 8), IDS),
        (lambda: models.BagOfTokens(9, 2), IDS),
    ],
)
def test_stock_models_take_any_batch_size(build, x, tmp_path):
    model = build()
    model.init(shapes.signature(x[:2]))
    interop.export(model, tmp_path / "model")
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    expected = jax.jit(model.with_mode("eval"))(x)
    for n in (1, 5):
        assert_allclose(exported.call(x[:n]), expected[:n], atol=1e-4)


def test_another_thread_keeps_its_optimizations_during_an_export(tmp_path):
    def look(x):
        seen.append((optimizations_are_on(), other_thread.submit(optimizations_are_on).result()))
        return x

    seen = []
    with ThreadPoolExecutor(1) as other_thread:
        model = initialised(tl.Serial(tl.Dense(2), tl.Fn("Look", look)), IMAGES)
        assert set(seen) == {(True, True)}
        seen.clear()
        interop.export(model, tmp_path / "model")
    assert set(seen) == {(False, True)}
    assert optimizations_are_on()
