import jax
import numpy as np
import pytest
from helpers import leaves, make_loop, mean_square
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise.optimizers import SGD

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)


@pytest.mark.parametrize("wrap", [tl.Serial, tl.Remat], ids=["plain", "scanned"])
def test_auxiliary_losses_reach_the_gradients_from_anywhere(wrap, any_layout):
    def block():
        return wrap(
            [
                tl.Dense(4, use_bias=False),
                tl.Branch([], [mean_square(), tl.AuxiliaryLoss("size", 0.5)]),
            ]
        )

    model = tl.Serial(block(), block(), tl.SummaryScalar("level"))
    loop = make_loop(model, [(X,)], mean_square(), SGD(0.1), **any_layout)
    weights = leaves(model.weights)

    def total(a, b):
        term = 0.5 * (((X @ a) ** 2).mean() + ((X @ a @ b) ** 2).mean())
        return ((X @ a @ b) ** 2).mean() + term, (term, (X @ a @ b).mean())

    for _ in range(2):
        (loss, rest), grads = jax.value_and_grad(total, (0, 1), has_aux=True)(*weights)
        weights = [w - 0.1 * g for w, g in zip(weights, grads, strict=True)]
    loop.run(2)
    assert_allclose(leaves(model.weights), weights, atol=1e-6)
    assert_allclose(
        [loop.metrics[f"train/{x}"] for x in ("loss", "size_loss", "summary_level")],
        [loss, *rest],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tl.Ensemble(lambda: x, 3),
        lambda x: [tl.Branch(x, tl.MomentumEncoder(x)), tl.Add()],
    ],
)
def test_an_auxiliary_loss_counts_once_among_copies(build):
    part = tl.Serial(tl.Branch(tl.Dense(2), [mean_square(), tl.AuxiliaryLoss()]))
    loop = make_loop(tl.Serial(build(part)), [(X,)], mean_square(), SGD(0.1))
    loop.run(2)
    assert loop.metrics["train/auxiliary_loss"] == pytest.approx(np.mean(X**2))


def test_an_auxiliary_loss_that_would_get_no_gradient_is_refused():
    inner = tl.Serial(tl.Dense(4), tl.Branch([], tl.AuxiliaryLoss()))
    model = tl.Serial(tl.Dup(), tl.ReversibleSerial(tl.ReversibleHalfResidual(inner)), tl.Add())
    with pytest.raises(ValueError, match="ReversibleSerial has a gradient of its own"):
        make_loop(model, [(X,)], mean_square(), SGD(0.1))
