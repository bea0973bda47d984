import jax
import numpy as np
import optax
import pytest
from helpers import fitting, leaves, make_loop
from numpy.testing import assert_allclose
from scipy.special import softmax

from stackwise import layers as tl
from stackwise import shapes
from stackwise.distributed import ShardFirstAxis
from stackwise.optimizers import SGD
from stackwise.supervised import EvalTask

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)
LABELS = np.random.default_rng(1).integers(0, 3, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"n_devices": 1},
        {"n_devices": 4},
        {"mesh": {"model": 2}, "sharding": ShardFirstAxis(tl.Ensemble)},
    ],
)
def test_members_learn_as_they_would_alone_behind_a_shared_trunk(options):
    model = tl.Serial(tl.Dense(4, use_bias=False), tl.Ensemble(lambda: [tl.Dense(3)], 2))
    evaluation = EvalTask(
        [(X, LABELS)], [tl.Serial(tl.EnsembleMean(), tl.CategoryCrossEntropy(), name="joint")]
    )
    loop = make_loop(
        model,
        [(X, LABELS)],
        tl.PerMember(tl.CategoryCrossEntropy()),
        SGD(0.1),
        eval_tasks=evaluation,
        **fitting(options),
    )
    trunk, w, b = before = leaves(model.weights)
    assert np.abs(w[0] - w[1]).min() > 0
    chances = np.mean([softmax(X @ trunk @ w[i] + b[i], -1) for i in range(2)], 0)
    assert loop.run_evals()["eval/joint"] == pytest.approx(
        -np.log(chances[range(8), LABELS]).mean()
    )

    def loss(trunk, w, b):
        each = [
            optax.softmax_cross_entropy_with_integer_labels(X @ trunk @ w[i] + b[i], LABELS)
            for i in range(2)
        ]
        return sum(each).mean() / 2

    loop.run(1)
    for new, old, g in zip(
        leaves(model.weights), before, jax.grad(loss, (0, 1, 2))(*before), strict=True
    ):
        assert_allclose(new, old - 0.1 * g, atol=1e-6)
    assert model.weights[1][0][0].addressable_shards[0].data.shape[0] == 2 - ("mesh" in options)


def test_members_have_their_own_dropout_and_state_and_switch_modes():
    model = tl.Ensemble(lambda: [tl.Dropout(0.5), tl.BatchNorm(0, momentum=0.0)], 2)
    model.init(shapes.signature(X))
    model(X)
    means, variances = (np.asarray(x)[:, 0] for x in model.state[1][:2])
    assert np.abs(means[0] - means[1]).max() > 0.1
    assert_allclose(
        model.with_mode("eval")(X), (X[:, None] - means) / np.sqrt(variances + 1e-5), 1e-4
    )


def test_an_ensemble_refuses_to_train_frozen_members():
    with pytest.raises(tl.LayerError, match="frozen only as a whole"):
        tl.Ensemble(lambda: [tl.freeze(tl.Dense(2)), tl.Dense(2)], 2).init(shapes.signature(X))
