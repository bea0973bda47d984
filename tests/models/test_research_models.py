import itertools
import pickle
import re
from functools import partial

import gin
import jax
import numpy as np
import pytest
from helpers import make_loop, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl

IDS = np.array([[3, 1, 4, 1, 5, 2], [2, 6, 5, 0, 0, 0]], np.int32)
KEY = np.array([0, 5], np.uint32)
SIZES = {"d_model": 4, "d_ff": 6, "n_heads": 2, "max_len": 16}
LSH = partial(tl.LSHSelfAttention, chunk_len=4)


def blocks_run(make, mode, n_calls):
    """Returns booleans `[n_calls, 4]`: which blocks each call computed."""
    ran, indices = [], itertools.count()

    def spy():
        index = next(indices)
        return tl.Fn("Spy", lambda x: (ran.append(index), x)[1])

    with fastmath.use_backend("numpy"):
        model = make(7, n_layers=4, dropout=0.0, ff_activation=spy, **SIZES)
        model = with_random_weights(model, IDS).with_mode(mode)
        calls = []
        for key in fastmath.random.split(KEY, n_calls):
            ran.clear()
            model(IDS, rng=key)
            calls.append(np.isin(range(4), ran))
    return np.array(calls)


def test_the_skipping_model_trains_a_prefix_of_its_blocks():
    make = partial(models.SkippingTransformerLM, skip_fraction=0.8)
    ran = blocks_run(make, "train", 150)
    assert (ran[:, :-1] >= ran[:, 1:]).all()
    assert_allclose(ran.mean(0), [1, 0.8, 0.6, 0.4], atol=0.12)
    assert blocks_run(make, "eval", 3).all()


def test_layer_drop_skips_blocks_independently_and_prunes_for_evaluation():
    make = partial(models.LayerDropTransformerLM, skip_fraction=[0.5, 0.5, 0.0, 0.3])
    ran = blocks_run(make, "train", 150)
    assert_allclose(ran.mean(0), [0.5, 0.5, 1, 0.7], atol=0.12)
    assert_allclose(np.mean(ran[:, 0] & ran[:, 1]), 0.25, atol=0.1)
    assert (blocks_run(make, "eval", 3) == [False, True, True, False]).all()
    assert blocks_run(partial(make, eval_skip_fraction=0), "eval", 3).all()


@pytest.mark.parametrize(
    ("skip_mode", "kept"),
    [
        ("even", (0, 1, 0, 1)),
        ("odd", (1, 0, 1, 0)),
        ("1half", (0, 0, 1, 1)),
        ("2half", (1, 1, 0, 0)),
    ],
)
def test_one_half_of_the_blocks_is_skipped_together(skip_mode, kept):
    make = partial(models.EveryOtherLayerDropTransformerLM, skip_mode=skip_mode)
    assert set(map(tuple, blocks_run(make, "train", 10))) == {kept, (1, 1, 1, 1)}


def test_a_new_rezero_block_does_nothing(backend):
    block, x = models.rezero.ResidualZero(tl.Dense(6), tl.Tanh()), np.float32(IDS)
    block.init(shapes.signature(x))
    assert_array_equal(block(x), x)


@pytest.mark.parametrize("kind", [tl.Attention, tl.SelfAttention])
def test_chunks_do_not_change_an_encoder(kind):
    make = partial(models.ConfigurableTransformerEncoder, 7, n_layers=2, mode="eval", **SIZES)
    with fastmath.use_backend("numpy"):
        whole = with_random_weights(make(attention_type=kind), IDS)
        chunked = with_random_weights(
            make(attention_type=kind, attention_chunk_size=1, ff_chunk_size=3), IDS
        )
        assert_allclose(chunked(IDS), whole(IDS), atol=1e-5)


@pytest.mark.parametrize("by_gin", [False, True])
def test_an_exact_reformer_ignores_the_padding_of_a_source_of_another_length(by_gin):
    options = {} if by_gin else {"exact_cross_attention": True}
    gin.bind_parameter("EncDecAttention.exact", by_gin)
    model = models.Reformer(7, 9, n_encoder_layers=1, n_decoder_layers=1, **SIZES, **options)
    with fastmath.use_backend("numpy"):
        model = with_random_weights(model, (IDS, IDS)).with_mode("eval")
        logits, _ = model((IDS[1:], IDS[:1]))
        assert_allclose(model((IDS[1:, :3], IDS[:1]))[0], logits, atol=1e-5)
        (attention,) = tl.find_layers(model, tl.EncDecAttention).values()
        attention.weights = (0 * attention.weights[0], *attention.weights[1:])
        assert not np.allclose(model((IDS[1:], IDS[:1]))[0], logits, atol=1e-3)


def test_loop_trains_and_resumes_an_lsh_reformer_on_changing_shapes(tmp_path):
    traced = []

    def activation():
        return tl.Fn("Spy", lambda x: (traced.append(x.shape[:2]), x)[1])

    def build():
        batches = [np.tile(np.arange(n, dtype=np.int32) % 4, (32 // n, 1)) for n in (8, 16)]
        data = itertools.cycle([(ids, ids) for ids in batches])
        model = models.ReformerLM(
            4, 8, 8, 4, 4, 1, 2, 0.0, 16, attention_type=LSH, ff_activation=activation
        )
        return make_loop(
            model, data, tl.CategoryCrossEntropy(), n_steps_per_checkpoint=30, output_dir=tmp_path
        )

    loop = build()
    loop.run(2)
    traced.clear()
    loop.run(28)
    assert traced == []  # Each shape was compiled once.
    resumed, ids = build(), np.arange(12, dtype=np.int32)[None] % 4
    model = resumed.model.with_mode("eval")
    logits, _ = jax.jit(model.pure_fn)(ids, model.weights, model.state, KEY)
    assert resumed.step == 30
    assert_array_equal(np.argmax(logits, -1), ids)


@pytest.mark.full_compilation
def test_a_deeper_reformer_needs_no_more_temporary_memory_for_gradients():
    def n_bytes(n_layers):
        ids, kinds = np.ones((2, 1024), np.int32), [tl.SelfAttention, tl.LSHSelfAttention]
        kinds = [partial(kind, chunk_len=32) for kind in kinds]
        model = models.ReformerLM(4, 32, 64, 8, 8, n_layers, 2, attention_type=kinds)
        weights, state = model.init(shapes.signature(ids))
        gradient = jax.jit(jax.grad(lambda w, x, key: model.pure_fn(x, w, state, key)[0].var()))
        return gradient.lower(weights, ids, KEY).compile().memory_analysis().temp_size_in_bytes

    assert n_bytes(6) < 1.15 * n_bytes(2)


@pytest.mark.parametrize(
    "name", [name for name in models.__all__ if re.match("[A-Z].*former", name)]
)
def test_models_pickle(name):
    model = getattr(models, name)(7, mode="eval")
    assert str(pickle.loads(pickle.dumps(model))) == str(model)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.ReformerLM, {"pos_type": "infinite"}),
    ],
)
def test_what_is_not_supported_says_so(make, options):
    with pytest.raises(NotImplementedError, match=f"{next(iter(options))}=.* is not supported"):
        make(7, **options)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (models.ReformerLM, {"pos_type": "sincos"}, "need pos_axial_shape"),
        (models.ReformerLM, {"n_layers": 3, "attention_type": [LSH, LSH]}, "multiple"),
        (models.LayerDropTransformerLM, {"skip_fraction": [0.1]}, "a list of 6"),
        (models.LayerDropTransformerLM, {"skip_fraction": 1.5}, "between 0 and 1"),
        (models.EveryOtherLayerDropTransformerLM, {"skip_mode": "third"}, "1half"),
    ],
)
def test_mistakes_are_named(make, options, reason):
    with pytest.raises(ValueError, match=reason):
        make(7, **options)
