from concurrent.futures import ThreadPoolExecutor

import gin
import jax
import numpy as np
import pytest
from helpers import assert_trees_close, initialised, run_python
from numpy.testing import assert_allclose

from stackwise import config, interop, models, shapes
from stackwise import layers as tl
from stackwise.fastmath.settings import optimizations_are_on

pytest.importorskip("flatbuffers")

RNG = np.random.default_rng(0)
IDS, IMAGES = RNG.integers(1, 9, (5, 8), np.int32), RNG.random((5, 8, 8, 3), np.float32)
SMALL = {"d_model": 8, "d_ff": 8, "n_heads": 2}
SHORT = SMALL | {"max_len": 12}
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


def siamese():
    config.load_config("siamese")
    return gin.query_parameter("train.model").scoped_configurable_fn()


def exported_for_any_length(model, folder):
    model.init(shapes.signature((IDS, IDS[:, :6]) if model.n_in == 2 else IDS))
    interop.export(model, folder / "model", any_length=True)
    return jax.export.deserialize(bytearray((folder / "model").read_bytes()))


@pytest.mark.parametrize(
    ("build", "max_len"),
    [
        (lambda: models.BagOfTokens(9, 2), None),
        (lambda: models.TransformerLM(9, n_layers=1, **SHORT), 12),
        (lambda: models.TransformerEncoder(9, n_layers=1, **SHORT), 12),
        (lambda: models.Transformer(9, n_encoder_layers=1, n_decoder_layers=1, **SHORT), 12),
        (lambda: models.GPT2(9, n_layers=1, **SHORT), 12),
        (lambda: models.Llama(9, n_layers=1, n_kv_heads=1, **SHORT), 12),
        (lambda: models.RNNLM(9, 8, n_layers=1), None),
        (lambda: models.GRULM(9, 8, n_layers=1), None),
        (siamese, None),
        (lambda: tl.Serial(tl.Embedding(9, 4), tl.Conv1d(3, 4, padding="SAME")), None),
    ],
)
def test_text_models_take_any_length_up_to_their_limit(build, max_len, tmp_path):
    model = build()
    exported = exported_for_any_length(model, tmp_path)
    longest, rng = max_len or 40, np.random.default_rng(0)
    for lengths in [(1, longest), (longest, 3)]:
        inputs = tuple(rng.integers(0, 9, (3, n), np.int32) for n in lengths[: model.n_in])
        expected = jax.jit(model.with_mode("eval"))(inputs if model.n_in == 2 else inputs[0])
        assert_trees_close(exported.call(*inputs), expected, atol=1e-4)
    for i in range(model.n_in if max_len else 0):
        too_long = [np.ones((1, 13 if j == i else 2), np.int32) for j in range(model.n_in)]
        with pytest.raises(ValueError, match="shape"):
            exported.call(*too_long)


def test_only_ids_get_a_length_and_only_on_request(tmp_path):
    model = initialised(tl.Parallel(tl.Embedding(9, 2), tl.Dense(2)), (IDS, IMAGES[:, 0, 0]))
    for any_length, length in [(True, "length1"), (False, "8")]:
        interop.export(model, tmp_path / "model", any_length=any_length)
        exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
        assert [str(x.shape[1]) for x in exported.in_avals] == [length, "3"]


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (lambda: [tl.Flatten(), tl.Dense(2)], "Dense_2"),
        (lambda: tl.AxialPositionalEncoding((3, 4), (2, 2)), "AxialPositionalEncoding"),
    ],
)
def test_a_model_that_needs_one_length_says_so(layers, cause, tmp_path):
    with pytest.raises(ValueError, match=f"(?s)for any length.*{cause}.*without `any_length`"):
        exported_for_any_length(tl.Serial(tl.Embedding(9, 4), layers()), tmp_path)
    assert not (tmp_path / "model").exists()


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
