import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from helpers import losses_of, make_loop, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models
from stackwise import layers as tl
from stackwise.supervised import decoding

IDS = np.random.default_rng(0).integers(1, 7, (1, 13), np.int32)
LINEAR = {"downsampling_fn": tl.LinearPooling, "upsampling_fn": tl.LinearUpsampling}
PLAIN = {"vanilla_attn_type": tl.CausalAttention, "middle_attn_type": tl.SelfAttention, **LINEAR}
small = partial(models.HourglassLM, 7, d_model=4, d_ff=6, n_heads=2, vanilla_layers=(0, 1))


def ready(hierarchy, **options):
    return with_random_weights(small(hierarchy=hierarchy, mode="eval", **options), IDS)


@pytest.mark.parametrize(
    ("hierarchy", "options"),
    [
        ("1@1", {}),
        ("1@3", {}),
        ("0@2 1@6 0@2", {"attention_upsampling_fn": tl.NaiveUpsampling}),
        ("1@3 0@3 1@6 0@3 1@3", LINEAR),
        ("1@4", PLAIN),
    ],
)
def test_a_position_sees_exactly_the_earlier_ids(hierarchy, options):
    length = IDS.shape[1]
    changed = np.where(np.eye(length, dtype=bool), 0, IDS)  # Row i has another id at position i.
    with fastmath.use_backend("numpy"):
        model = ready(hierarchy, **options)
        logits, *others = model(np.concatenate([IDS, changed]))
        of_a_prefix = model(IDS[:, :6])[0]
    change = np.abs(others - logits).max(axis=-1)
    assert_allclose(np.tril(change), 0, atol=1e-5)
    assert np.diagonal(change, 1).min() > 1e-4
    assert_allclose(of_a_prefix, logits[:6], atol=1e-4)


def test_relative_attention_shares_its_biases_however_it_is_given():
    kind = partial(tl.RelativeAttentionWrapper, max_inference_length=8)
    with fastmath.use_backend("numpy"):
        model = ready("1@2", vanilla_attn_type=kind, middle_attn_type=tl.RelativeAttentionWrapper)
        assert len(tl.find_layers(model, tl.Weights)) == 2
        assert_array_equal(pickle.loads(pickle.dumps(model))(IDS), ready("1@2")(IDS))


@pytest.mark.parametrize("hierarchy", ["", "2", "1@0", "1@2 1@2", "1@2 1@4 2@2", "1@2 1@3 1@2"])
def test_a_wrong_hierarchy_is_refused(hierarchy):
    with pytest.raises(ValueError, match="hierarchy must"):
        small(hierarchy=hierarchy)


@pytest.mark.parametrize("options", [{}, PLAIN], ids=["relative", "with caches"])
def test_predict_mode_is_refused(options):
    with pytest.raises(ValueError, match=r"no cache.*eval_mode=True"):
        small(mode="predict", **options)
    with fastmath.use_backend("numpy"), pytest.raises(tl.LayerError, match="eval_mode=True"):
        decoding.generate(ready("0@3", **options), IDS[:, :2], max_new_tokens=2)


def test_sampling_in_eval_mode_takes_the_likeliest_ids():
    with fastmath.use_backend("numpy"):
        model = ready("0@3")
        new = decoding.autoregressive_sample(
            model, IDS[:, :2], temperature=0, eos_id=-1, max_length=4, eval_mode=True
        )
        logits = model(np.concatenate([IDS[:, :2], new], axis=1))
    assert_array_equal(new, logits[:, 2:].argmax(axis=-1))


def test_it_trains():
    batches = itertools.repeat((IDS, IDS, np.ones(IDS.shape, np.float32)))
    model = small(hierarchy="0@3", vanilla_layers=(0, 0), downsampling_fn=tl.AveragePooling)
    losses = losses_of(make_loop(model, batches), 20)
    assert losses[-1] < 0.8 * losses[0]
