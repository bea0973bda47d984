"""What the recorded cases leave out."""

import numpy as np
import pytest
from helpers import initialised, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.layers.adapters.surgery import with_replacements

IDS = np.array([[3, 1, 4, 1], [2, 6, 5, 0]], np.int32)


@pytest.mark.parametrize("make", [tl.LSTM, tl.GRU])
def test_a_recurrent_layer_may_be_wider_than_its_input(make, backend):
    model = tl.Serial(tl.Embedding(50, 8), make(20))
    model.init(shapes.signature(IDS))
    assert model(IDS).shape == (2, 4, 20)


def test_the_neural_gpu_drops_out_only_in_training():
    def outputs(mode):
        model = models.NeuralGPU(3, 2, 7, mode)
        model.init(shapes.signature(IDS[None]))
        return [model(IDS[None], rng=fastmath.random.get_prng(seed)) for seed in (0, 1)]

    assert_array_equal(*outputs("eval"))
    assert not np.allclose(*outputs("train"))


def test_a_fault_in_a_users_attention_is_not_hidden_by_the_second_way_to_call_it():
    def attention(*, n_heads, d_qk, **options):
        raise TypeError("the real fault")

    with pytest.raises(TypeError, match="Called like SelfAttention: the real fault"):
        models.ConfigurableTransformerLM(5, n_layers=1, attention_type=attention)


def small_llama(**options):
    return models.Llama(7, d_model=4, d_ff=6, n_layers=3, n_heads=2, **options)


def test_a_llama_with_zero_outputs_starts_as_the_identity_and_predicts_evenly():
    model = small_llama(zero_init_outputs=True, convolution_size=3)
    with fastmath.use_backend("numpy"):
        model.init(shapes.signature(IDS))
        x = model.sublayers[0](IDS)
        for layer in tl.find_layers(model, ["*.Block", "*.CausalDepthwiseConv"]).values():
            assert_array_equal(layer(x), x)
        assert not model(IDS).any()


def test_a_value_residual_mixes_in_the_values_of_the_first_block():
    def dense_of(values):
        return values.sublayers[0]

    with fastmath.use_backend("numpy"):
        model = with_random_weights(small_llama(has_value_residual=True), IDS)
        plain = initialised(small_llama(), IDS)
        for kind in (tl.Embedding, tl.Dense, tl.RMSNorm):
            for old, new in zip(
                *(tl.find_layers(x, kind).values() for x in (model, plain)), strict=True
            ):
                new.weights = old.weights
        first, *later = map(dense_of, tl.find_layers(plain, "*.Values").values())
        norm = next(iter(tl.find_layers(plain, tl.RMSNorm).values()))
        first_values = norm(plain.sublayers[0](IDS)) @ first.weights
        mixes = dict(
            zip(map(id, later), tl.find_layers(model, tl.ValueResidual).values(), strict=True)
        )

        def mixed(layer):
            if id(layer) not in mixes:
                return None
            (a, b), w = mixes[id(layer)].weights, layer.weights
            return tl.Fn("Mixed", lambda x: a * (x @ w) + b * first_values)

        assert len(mixes) == 2
        assert_allclose(model(IDS), with_replacements(plain, mixed)(IDS), rtol=1e-4, atol=1e-5)
