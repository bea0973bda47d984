import numpy as np
import optax
import pytest
from helpers import assert_trees_close
from numpy.testing import assert_equal
from optimizers.wrappers.helpers import FIRST, gradients, trained

from stackwise.optimizers import (
    SGD,
    AdamW,
    Graft,
)


@pytest.mark.parametrize("globally", [False, True])
def test_grafting(globally, devices):
    w, adam = FIRST, optax.adamw(0.1, weight_decay=0.01)
    state = adam.init(w)
    for _ in range(3):
        g = gradients(w)
        d, state = adam.update(g, state, w)
        m_norms, d_norms = (np.array([np.linalg.norm(x) for x in xs]) for xs in (g, d))
        ratios = (
            np.full(4, np.linalg.norm(m_norms) / np.linalg.norm(d_norms))
            if globally
            else m_norms / d_norms
        )
        w = [x + 0.05 * ratio * step for x, ratio, step in zip(w, ratios, d, strict=True)]
    assert_trees_close(
        trained(Graft(SGD(0.05), AdamW(0.1), globally=globally), **devices), w, atol=1e-5
    )


def test_a_zero_direction_gives_a_zero_step():
    assert_equal(trained(Graft(SGD(0.1), optax.set_to_zero())), FIRST)
