"""What the recorded cases leave out."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl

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
