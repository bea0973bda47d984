"""Transformer2, the Terraformer and ReformerShortenLM."""

import pickle
from functools import partial

import gin
import jax
import numpy as np
import pytest
from helpers import with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.errors import LayerError
from stackwise.supervised import decoding

SOURCE = np.array([[3, 1, 4, 1, 5, 2], [2, 0, 0, 0, 0, 0], [6, 5, 3, 0, 0, 0]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5], [1, 1, 2, 6, 4]], np.int32)
FED = np.pad(IDS, [(0, 0), (1, 0)])[:, :-1]
KEY = np.array([0, 5], np.uint32)

SIZES = {"d_model": 8, "d_ff": 6, "n_heads": 2, "max_len": 8, "n_decoder_attention_layers": 1}
SIZES |= {"n_encoder_layers": 1, "n_decoder_layers": 1}
TERRAFORMER = partial(models.ConfigurableTerraformer, 7, **SIZES)
TRANSFORMER2 = partial(models.Transformer2, 7, **SIZES)
SHORTEN = partial(models.ReformerShortenLM, 7, d_embedding=2, d_model=4, d_ff=6, n_layers=1)
LOCAL = partial(tl.SelfAttention, chunk_len=2, n_chunks_before=1)
CONV = tl.MultiplicativeConvCausalAttention


class RunningSum(tl.Layer):
    """Stands for attention that was written for Trax: it declares nothing about its cache."""

    def __init__(self, d_feature, n_heads, dropout, mode):
        super().__init__()
        self._is_predicting = mode == "predict"

    def init_weights_and_state(self, input_signature):
        self.state = np.zeros(input_signature.shape[::2], np.float32)

    def forward(self, x):
        sums = self.state[:, None] + fastmath.numpy.cumsum(x, axis=1)
        if self._is_predicting:
            self.state = sums[:, -1]
        return sums


def terraformer(attention, **options):
    return partial(TERRAFORMER, encoder_decoder_attention_type=attention, **options)


MODELS = {
    "default": TERRAFORMER,
    "sparse": terraformer(CONV, ff_use_sru=(1, 2), ff_sparsity=3, loss_sparsity=1),
    "local": terraformer(LOCAL, reversible_encoder=True, ff_chunk_size=2, attention_chunk_size=1),
    "widening": terraformer(
        [tl.CausalFavor, partial(tl.CausalAttention, use_dconv=True), tl.SelfAttention],
        n_decoder_layers=3,
        half_before_layer=1,
        double_after_layer=1,
        n_layers_forget=1,
        pos_type=None,
    ),
    "Transformer2": partial(TRANSFORMER2, ff_use_sru=(1, 2)),
    "Transformer2, local": partial(
        TRANSFORMER2, encoder_attention_type=tl.SelfAttention, decoder_attention_type=LOCAL
    ),
}


@pytest.fixture
def on_numpy():
    with fastmath.use_backend("numpy"):
        yield


def ready(make, mode):
    return with_random_weights(make(mode=mode), (SOURCE, IDS), scale=0.5)


def whole(make, source=SOURCE, ids=IDS):
    with fastmath.use_backend("numpy"):
        return ready(make, "eval")((source, ids))[0]


def in_steps(model, source=SOURCE, cuts=(2, 3), transform=lambda f: f):
    step, state, outputs = transform(model.pure_fn), model.state, []
    for ids in np.split(FED, cuts, axis=1):
        (logits, _), state = step((source, ids), model.weights, state, KEY)
        outputs.append(logits)
    return np.concatenate(outputs, axis=1)


def assert_close(got, expected):
    assert_allclose(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_predict_mode_is_exact_after_sources_of_unequal_lengths(name, on_numpy):
    make = MODELS[name]
    assert_close(in_steps(ready(make, "predict")), whole(make))
    original = ready(make, "eval")
    expected, _ = original((SOURCE, IDS))  # This call changes the state that a view starts with.
    assert_close(in_steps(original.with_mode("predict"), cuts=(1, 2)), expected)


def test_compiled_predict_mode_is_exact():
    make = MODELS["sparse"]
    assert_close(in_steps(ready(make, "predict"), cuts=(3, 4), transform=jax.jit), whole(make))


@pytest.mark.slow
def test_compiled_generation_from_one_padded_source():
    make, source = MODELS["local"], SOURCE[2:]
    ids = decoding.generate(ready(make, "train"), source, max_new_tokens=4, temperature=0)
    assert_array_equal(ids, whole(make, source, ids).argmax(-1))


@pytest.mark.parametrize("lengths", [(4, 4, 4), (0, 6, 2)])
def test_equally_padded_and_empty_sources(lengths, on_numpy):
    source = np.where(np.arange(6) < np.array(lengths)[:, None], SOURCE[0], 0)
    assert_close(in_steps(ready(TRANSFORMER2, "predict"), source), whole(TRANSFORMER2, source))


def test_a_cache_that_is_not_declared_is_kept_for_each_row(on_numpy):
    make = terraformer(RunningSum)
    assert_close(in_steps(ready(make, "predict")), whole(make))


@pytest.mark.parametrize("make", [TERRAFORMER, TRANSFORMER2])
def test_padding_changes_no_logits(make):
    assert_close(whole(make)[2:], whole(make, SOURCE[2:, :3], IDS[2:]))


def test_samplers_take_the_likeliest_ids_of_the_whole_pass(on_numpy):
    make = MODELS["Transformer2"]
    ids = decoding.generate(ready(make, "train"), SOURCE, max_new_tokens=4, temperature=0)
    assert_array_equal(ids, whole(make, ids=ids).argmax(-1))
    sampled = decoding.autoregressive_sample(
        ready(make, "predict"), SOURCE, 3, temperature=0, eos_id=-1, max_length=4
    )
    assert_array_equal(sampled, ids)


def test_state_from_another_mode_does_not_hide_the_source(on_numpy):
    model = ready(TERRAFORMER, "predict")
    (concat,) = [x for x in model.sublayers if isinstance(x, models.transformer2.ConcatWithPadding)]
    concat.state = np.zeros(1, np.int32)
    assert_close(in_steps(model), whole(TERRAFORMER))


def test_predicting_refuses_a_full_cache_and_a_new_batch_size(on_numpy):
    model = ready(terraformer(partial(tl.CausalAttention, max_inference_length=11)), "predict")
    model((SOURCE, FED))
    with pytest.raises(LayerError, match="batch size changed"):
        model((SOURCE[:2], FED[:2, :1]))
    with pytest.raises(LayerError, match="max_inference_length=11"):
        model((SOURCE, FED[:, :1]))


@pytest.mark.slow
def test_reversible_gradients_equal_plain_autodiff(monkeypatch):
    model = ready(terraformer(tl.SelfAttention, n_encoder_layers=0, pos_type=None), "train")

    def gradients():
        def loss(weights):
            (logits, _), state = model.pure_fn((SOURCE, IDS), weights, model.state, KEY)
            assert shapes.signature(state) == shapes.signature(model.state)
            return (logits**2).mean()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(model.weights))

    reversible = gradients()
    monkeypatch.setattr(tl.ReversibleLayer, "has_backward", False)
    for got, expected in zip(reversible, gradients(), strict=True):
        assert_close(got, expected)


def test_the_old_name_takes_old_keywords_and_its_own_bindings():
    gin.parse_config(["Reformer2.d_model = 8", "Reformer2.axial_pos_shape = 'sin-cos'"])
    expected = models.ConfigurableTerraformer(7, d_model=8, n_heads=2, pos_type="sin-cos")
    assert str(models.Reformer2(7, n_heads=2)) == str(expected)


@pytest.mark.parametrize("make", [TERRAFORMER, TRANSFORMER2])
def test_a_predicting_model_pickles(make, on_numpy):
    assert_close(in_steps(pickle.loads(pickle.dumps(ready(make, "predict")))), whole(make))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="must divide half of d_model"):
        TERRAFORMER(n_heads=8)
    with pytest.raises(ValueError, match="needs an output_vocab_size"):
        models.ConfigurableTerraformer(None)


@pytest.mark.parametrize("factor", [1, 3])
def test_a_shortened_model_sees_only_earlier_ids_at_any_length(factor, on_numpy):
    model = with_random_weights(SHORTEN(shorten_factor=factor, mode="eval"), SOURCE, scale=0.5)
    expected = model(SOURCE)
    for length in range(1, 6):
        ids = np.pad(SOURCE[:, : length - 1], [(0, 0), (0, 1)], constant_values=6)
        assert_close(model(ids), expected[:, :length])


def test_a_shortened_model_refuses_predict_mode(on_numpy):
    assert models.reformer.ReformerShortenLM is models.ReformerShortenLM
    with pytest.raises(ValueError, match="no predict mode"):
        SHORTEN(mode="predict")
    with pytest.raises(LayerError, match="no predict mode"):
        with_random_weights(SHORTEN(), IDS).with_mode("predict")(IDS)
