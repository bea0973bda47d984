import numpy as np
from helpers import make_loop
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise.fastmath import numpy as jnp
from stackwise.optimizers import SGD


def test_weight_noise_is_gaussian_only_in_training_and_can_be_replayed(any_layout, tmp_path):
    def build(**options):
        model = tl.WeightNoise(
            tl.Dense(500, lambda shape, _: jnp.zeros(shape), use_bias=False), 0.3
        )
        loss = tl.Fn("HalfSquares", lambda y: jnp.mean(jnp.sum(y**2, -1)) * 4)  # Its gradient is w.
        return make_loop(
            model, [(np.eye(8, dtype=np.float32),)], loss, SGD(1.0), **any_layout, **options
        )

    loop, noises = build(output_dir=tmp_path), []
    for _ in range(2):
        loop.run(1)
        noises.append(-np.asarray(loop.model.weights).ravel())
    assert_allclose(
        [np.mean(noises), *np.std(noises, 1), np.corrcoef(noises)[0, 1] / 3],
        [0, 0.3, 0.3, 0],
        atol=0.015,
    )
    assert_array_equal(loop.eval_model(np.eye(8, dtype=np.float32)), loop.model.weights)
    resumed, straight = build(output_dir=tmp_path), build()
    resumed.run(1)
    straight.run(3)
    assert_array_equal(resumed.model.weights, straight.model.weights)
