"""What the recorded cases leave out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl

IDS = np.array([[3, 1, 4, 1], [2, 6, 5, 0]], np.int32)


@pytest.mark.parametrize("make", [tl.LSTM, tl.GRU])
def test_a_recurrent_layer_may_be_wider_than_its_input(make, backend):
    model = tl.Serial(tl.Embedding(50, 8), make(20))
    model.init(shapes.signature(IDS))
    assert model(IDS).shape == (2, 4, 20)


@pytest.mark.parametrize("by_view", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda mode: models.RNNLM(7, 4, mode=mode),
        lambda mode: models.RNNLM(7, 4, 1, tl.GRUCell, 1, mode=mode),
        lambda mode: models.GRULM(7, 4, 2, mode),
        lambda mode: models.LSTMSeq2SeqAttn(7, 7, 4, 1, 1, mode=mode),
    ],
)
def test_predicting_step_by_step_matches_the_whole_sequence(make, by_view):
    def logits(model, ids):
        return model((IDS, ids))[0] if model.n_in == 2 else model(ids)

    with fastmath.use_backend("numpy"):
        model = make("eval")
        signature = shapes.signature((IDS, IDS) if model.n_in == 2 else IDS)
        weights, _ = model.init(signature)
        predicting = model.with_mode("predict") if by_view else make("predict")
        predicting.init(signature)
        predicting.weights = fastmath.nested_map(lambda w: np.random.randn(*w.shape), weights)
        model.weights = predicting.weights
        shifted = np.pad(IDS, [(0, 0), (1, 0)])[:, :-1]
        steps = [logits(predicting, part) for part in np.split(shifted, [2, 3], axis=1)]
        assert_allclose(np.concatenate(steps, axis=1), logits(model, IDS), atol=1e-5)


def test_the_neural_gpu_drops_out_only_in_training():
    def outputs(mode):
        model = models.NeuralGPU(3, 2, 7, mode)
        model.init(shapes.signature(IDS[None]))
        return [model(IDS[None], rng=fastmath.random.get_prng(seed)) for seed in (0, 1)]

    assert_array_equal(*outputs("eval"))
    assert not np.allclose(*outputs("train"))
