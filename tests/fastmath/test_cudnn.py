"""cuDNN's attention. Without a GPU, XLA's stands in for it, and the call is lowered for CUDA."""

import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close
from numpy.testing import assert_array_equal

from stackwise import fastmath
from stackwise.fastmath import kernels
from stackwise.fastmath.backends import active
from stackwise.fastmath.kernels import cudnn
from stackwise.fastmath.settings import without_optimizations

pytestmark = pytest.mark.gpu

HAS_GPU = jax.default_backend() == "gpu"
PADDING = (np.arange(64) < np.array([[64], [21], [0]]))[:, None, None]
# The number of queries, that of heads of keys, the mask, and where a causal sequence starts.
CASES = {
    "causal": (64, 4, None, 0),
    "grouped heads": (64, 2, None, 0),
    "padding": (64, 4, PADDING, None),
    "causal with padding": (64, 1, PADDING, 0),
    "cross": (32, 4, PADDING, None),
}


@pytest.fixture(autouse=True)
def _in_bfloat16_on_a_gpu(monkeypatch):
    monkeypatch.setattr(active(), "default_device", lambda: "gpu")
    with fastmath.use_precision("bfloat16"):
        yield


def case(name):
    """Returns a function that gives attention's result and gradients, and its arguments."""
    n_queries, n_shared, mask, start = CASES[name]

    def with_gradients(*arrays):
        y, pull_back = jax.vjp(lambda *arrays: kernels.attention(*arrays, mask, start), *arrays)
        return y, pull_back(jnp.cos(y))

    shapes = [(3, n_queries, 4, 64), *[(3, 64, n_shared, 64)] * 2]
    return jax.jit(with_gradients), [np.random.randn(*x).astype(np.float32) for x in shapes]


@pytest.fixture(autouse=True)
def _forgetting_what_cudnn_takes():
    clear = cudnn._cudnn_takes.cache_clear
    yield
    clear()


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_definition(name, monkeypatch):
    monkeypatch.setattr(cudnn, "_IMPLEMENTATION", "cudnn" if HAS_GPU else "xla")
    with without_optimizations(), fastmath.use_precision("float32"):
        plain, arrays = case(name)
        expected = plain(*arrays)
    with mock.patch("jax.nn.dot_product_attention", wraps=jax.nn.dot_product_attention) as spy:
        lowered = case(name)[0].lower(*arrays)
    assert spy.called
    for ours, theirs in zip(
        *map(jax.tree.leaves, (lowered.compile()(*arrays), expected)), strict=True
    ):
        assert_trees_close(ours, theirs, rtol=0, atol=0.03 * np.abs(theirs).max())


@pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")
@pytest.mark.parametrize("name", CASES)
def test_it_lowers_for_cuda(name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "_cudnn_takes", lambda *shapes: True)
    function, arrays = case(name)
    text = function.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" not in text
    assert "CustomSPMDPartitioning" in text or "__cudnn" in text


@pytest.mark.skipif(HAS_GPU, reason="needs cuDNN to be absent")
def test_attention_falls_back_from_cudnn_and_logs_the_cause_once(caplog):
    arrays = np.random.randn(3, 2, 5, 1, 8).astype(np.float32)
    results = [kernels.attention(*arrays, None, 0) for _ in range(2)]
    with without_optimizations():
        assert_array_equal(results, [kernels.attention(*arrays, None, 0)] * 2)
    [(logger, level, message)] = caplog.record_tuples
    assert (logger, level) == ("stackwise", logging.WARNING)
    assert "(2, 5, 1, 8)" in message
    assert "cuDNN is not detected" in message
