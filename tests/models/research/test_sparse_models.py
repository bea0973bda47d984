"""The sparsity options of the configurable Transformers and the Reformers."""

import itertools
from functools import partial

import numpy as np
import pytest
from helpers import leaves, losses_of, make_loop, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.supervised import decoding

SOURCE = np.array([[3, 1, 4, 1], [2, 6, 0, 0]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5, 2], [2, 6, 5, 3, 5, 1]], np.int32)
SIZES = {"d_model": 4, "d_ff": 12, "n_heads": 2, "max_len": 8, "dropout": 0.0}
LM = partial(models.ConfigurableTransformerLM, 8, n_layers=1, **SIZES)
PAIR = {"n_encoder_layers": 1, "n_decoder_layers": 1, **SIZES}
CONV = tl.MultiplicativeConvCausalAttention

MODELS = {
    "sparse": partial(LM, attention_type=CONV, ff_sparsity=4, loss_sparsity=2, ff_chunk_size=2),
    "experts": partial(LM, attention_type=tl.CausalFavor, ff_sparsity=4, ff_sparsity_type="Switch"),
    "with a source": partial(
        models.ConfigurableTransformer,
        8,
        **PAIR,
        encoder_attention_type=tl.Favor,
        enc_dec_attention_sparsity=(2, 2),
        ff_sparsity=3,
        ff_sparsity_type="Block",
        loss_sparsity=2,
        loss_sparsity_prob=0.5,
    ),
    "ReformerLM": partial(
        models.ReformerLM, 8, n_layers=1, **SIZES, ff_sparsity="4 2 0.1 0.3", loss_sparsity=2
    ),
    "Reformer": partial(models.Reformer, 8, **PAIR, ff_sparsity=(4, 2), exact_cross_attention=True),
}


def inputs_for(model, ids):
    return (SOURCE, ids) if model.n_in == 2 else ids


def logits_of(model, ids):
    return leaves(model(inputs_for(model, ids)))[0]


def ready(name, mode):
    model = MODELS[name](mode=mode)
    return with_random_weights(model, inputs_for(model, IDS), scale=0.7)


@pytest.mark.parametrize("name", MODELS)
def test_steps_match_the_whole_sequence(name):
    pieces = np.split(np.pad(IDS, [(0, 0), (1, 0)])[:, :-1], [4, 5], axis=1)
    with fastmath.use_backend("numpy"):
        model = ready(name, "train")
        expected = logits_of(model.with_mode("eval"), IDS)
        for predicting in (model.with_mode("predict"), ready(name, "predict")):
            found = np.concatenate([logits_of(predicting, ids) for ids in pieces], axis=1)
            assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_generate_picks_the_likeliest_ids_of_the_whole_pass():
    model = ready("sparse", "train")
    new_ids = decoding.generate(model, IDS[:, :3], max_new_tokens=3, temperature=0.0)
    with fastmath.use_backend("numpy"):
        logits = logits_of(model.with_mode("eval"), np.concatenate([IDS[:, :3], new_ids], axis=1))
    assert_array_equal(new_ids, logits[:, 3:].argmax(-1))


@pytest.mark.slow
def test_a_sparse_reversible_model_learns():
    model = MODELS["ReformerLM"](attention_type=CONV, ff_chunk_size=4)
    loop = make_loop(model, itertools.repeat((IDS, IDS, np.ones(IDS.shape, np.float32))))
    losses = losses_of(loop, 30)
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize(("ff_sparsity", "rank"), [(4, 3), ("4", 3), ([4, 5], 5), ("4 5 0. .5", 5)])
def test_the_forms_of_ff_sparsity(ff_sparsity, rank):
    weights, _ = LM(ff_sparsity=ff_sparsity).weights_and_state_signature(shapes.signature(IDS))
    assert (rank, 3, 4) in [w.shape for w in fastmath.tree_leaves(weights)]


@pytest.mark.parametrize("ff_sparsity", [(4, 2, 0.1), "4,2", -1])
def test_another_form_is_refused(ff_sparsity):
    with pytest.raises(ValueError, match="ff_sparsity must be"):
        LM(ff_sparsity=ff_sparsity)


def test_a_misspelt_type_gives_dense_blocks_and_says_so():
    with pytest.warns(UserWarning, match="Did you mean 'Switch'"):
        assert str(LM(ff_sparsity=4, ff_sparsity_type="switch")) == str(LM())
