"""Muon against optax's, and which arrays it takes for hidden matrices."""

import jax
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, fitting, leaves, mean_square, with_random_weights
from numpy.testing import assert_allclose, assert_equal
from optax.contrib import MuonDimensionNumbers
from optimizers.wrappers.helpers import X, history_under, trained

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.distributed import FullyShard
from stackwise.optimizers import (
    Accumulate,
    Graft,
    MovingAverage,
    Muon,
    Partition,
    Prune,
    Trainer,
    WeightArrays,
)
from stackwise.rewriting import repeats

IDS, VECTORS = shapes.ShapeDtype((1, 4), np.int32), shapes.ShapeDtype((1, 4, 6))


@pytest.fixture
def on_numpy():
    with fastmath.use_backend("numpy"):
        yield


def muon_arrays(model, signature, **options):
    """Returns the shapes of the arrays that get Muon's own rule."""
    weights = fastmath.tree_leaves(model.init(signature)[0])
    rules = Muon(**options).bound_to(WeightArrays(model)).rules_for(weights)
    return [w.shape for w, rule in zip(weights, rules, strict=True) if rule == "Muon"]


def test_it_matches_optax_under_a_schedule_with_decay_and_clipping():
    def schedule(step):
        return 0.1 / step

    rules = {
        "muon": optax.contrib.muon(lambda t: schedule(t + 1), beta=0.9, weight_decay=0.3),
        "adam": optax.adamw(lambda t: 0.5 * schedule(t + 1), 0.8, 0.9, 1e-3, weight_decay=0.2),
    }
    reference = optax.chain(
        optax.clip_by_global_norm(2.0), optax.partition(rules, ["muon", "adam", "adam", "adam"])
    )
    optimizer = Muon(
        momentum=0.9,
        weight_decay=0.3,
        adam_rate_factor=0.5,
        adam_weight_decay=0.2,
        b1=0.8,
        b2=0.9,
        eps=1e-3,
        clip_grad_norm=2.0,
    )
    expected = history_under(reference._replace(update=jax.jit(reference.update)))[-1]
    assert_trees_close(trained(optimizer, lr_schedule=schedule), expected, atol=1e-5)


def test_heads_kernels_and_members_are_matrices_as_optax_is_told():
    attention = tl.SelfAttention(n_heads=2, d_qk=4, d_v=2, causal=True)
    channels_first = tl.Conv(5, (2,), dimension_numbers=("NCW", "OIW", "NCW"), use_bias=False)
    members = tl.Ensemble(lambda: tl.Ensemble(lambda: tl.Dense(3, use_bias=False), 2), 3)
    model = tl.Serial(attention, channels_first, members, tl.Dense(2, use_bias=False))
    numbers = [*[(1, (0, 2))] * 3, ((0, 1), 2), ((1, 2), 0), (2, 3)]
    numbers = [MuonDimensionNumbers(*each) for each in numbers]
    rng = np.random.default_rng(0)
    with fastmath.use_backend("numpy"):
        weights = leaves(model.init(VECTORS)[0])
        grads = [rng.standard_normal(w.shape, np.float32) for w in weights]
        optimizer = Muon(0.1, n_iterations=4).bound_to(WeightArrays(model))
        found, _, norms = optimizer.tree_update(0, grads, weights, *optimizer.tree_init(weights))
    reference = optax.contrib.muon(0.1, ns_steps=4, muon_weight_dimension_numbers=lambda _: numbers)
    step = jax.jit(
        lambda g, w: optax.apply_updates(w, reference.update(g, reference.init(w), w)[0])
    )
    assert_trees_close(found[:-1], step(grads[:-1], weights[:-1]), atol=1e-5)
    for name, arrays in (("weights_l2", weights), ("gradients_l2", grads)):
        assert_allclose(norms[name], np.sqrt(sum(np.sum(x**2) for x in arrays)), rtol=1e-5)


def mlp():
    return tl.Serial(tl.Dense(5), tl.Relu(), tl.Dense(2), tl.LogSoftmax())


def llama(**options):
    return models.Llama(9, d_model=4, d_ff=7, n_layers=1, n_heads=1, **options)


def transformer():
    return models.TransformerLM(9, d_model=4, d_ff=7, n_layers=1, n_heads=1, max_len=4)


IN_LLAMA = [*[(4, 4)] * 4, (4, 7), (4, 7), (7, 4)]


@pytest.mark.parametrize(
    ("make", "signature", "options", "expected"),
    [
        (llama, IDS, {}, IN_LLAMA),
        (lambda: llama(tie_embeddings=True), IDS, {}, IN_LLAMA),
        (llama, IDS, {"adam_for": "*Attention"}, IN_LLAMA[4:]),
        (llama, IDS, {"muon_for": "*Head"}, [*IN_LLAMA, (4, 9)]),
        (llama, IDS, {"muon_for": "*", "adam_for": tl.Dense}, [(9, 4)]),
        (mlp, VECTORS, {"adam_for": "*Dense_5/kernel", "muon_for": "*"}, [(5, 2)]),
        (transformer, IDS, {}, [*[(4, 4)] * 4, (4, 7), (7, 4)]),
        (
            lambda: [tl.CausalDepthwiseConv(), tl.Conv1d(3, 2), mlp()],
            VECTORS,
            {},
            [(2, 6, 3), (3, 5)],
        ),
        (lambda: [tl.GRU(6), tl.Dense(2)], VECTORS, {}, [(12, 12), (12, 6)]),
        (lambda: tl.Branch(mlp(), tl.Dense(1)), VECTORS, {}, [(6, 5)]),
        (lambda: tl.Residual(tl.Dense(6)), VECTORS, {}, [(6, 6)]),
        (lambda: tl.Ensemble(mlp, 3), VECTORS, {}, [(3, 6, 5)]),
        (lambda: tl.Ensemble(mlp, 3), VECTORS, {"muon_for": "*"}, [(3, 6, 5), (3, 5, 2)]),
        (lambda: [tl.Ensemble(mlp, 3), tl.Dense(1)], VECTORS, {}, [(3, 6, 5), (3, 5, 2)]),
        (lambda: [(x := tl.Dense(6)), x, mlp()], VECTORS, {}, [(6, 6), (6, 5)]),
    ],
)
def test_hidden_matrices_are_chosen_by_layer(make, signature, options, expected, on_numpy):
    assert muon_arrays(tl.Serial(make()), signature, **options) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: Accumulate(x, 2),
        lambda x: MovingAverage(Prune(Graft(x, x), 0.5, 10, 20)),
        lambda x: Partition({"2": x, "*": x}),
    ],
)
def test_wrappers_that_change_no_step_leave_its_steps_alone(wrap):
    assert_trees_close(trained(wrap(Muon())), trained(Muon()), atol=1e-5)


@pytest.mark.parametrize(("adam_for", "is_scanned"), [(None, True), ("0.2", False)])
def test_scanned_blocks_step_as_unrolled_ones_do(adam_for, is_scanned, monkeypatch):
    def stepped(min_blocks):
        monkeypatch.setattr(repeats, "MIN_BLOCKS", min_blocks)
        blocks = [tl.Residual(tl.Dense(4), tl.Tanh()) for _ in range(3)]
        model = tl.Serial(tl.Dense(4), blocks, tl.Dense(2))
        joined = with_random_weights(tl.Serial(model, mean_square()), X)
        tl.freeze(model, "0")
        trainer = Trainer(joined, Muon(adam_for=adam_for))
        for step in range(2):
            trainer.one_step(X, fastmath.random.get_prng(0), step)
        return trainer._step.has_scans, leaves((model.weights, trainer.slots))

    (has_scans, found), (_, expected) = stepped(3), stepped(100)
    assert has_scans == is_scanned
    assert_trees_close(found, expected, atol=1e-5)


def test_a_frozen_head_makes_no_other_layer_the_head():
    model = with_random_weights(tl.Serial(mlp(), mean_square()), X)
    trainer = Trainer(tl.freeze(model, "0.2"), Muon())
    assert trainer.rules() == ["Muon", "Muon(AdamW)", None, None]


@pytest.mark.slow
def test_sharded_and_resumed(tmp_path):
    options = fitting({"sharding": FullyShard(), "n_devices": 4})
    trained(Muon(), 1, output_dir=tmp_path, **options)
    resumed = trained(Muon(), 2, output_dir=tmp_path, **options)
    assert_equal(resumed, trained(Muon(), **options))
    assert_trees_close(resumed, trained(Muon()), atol=1e-5)


class Mislabelled(tl.Dense):
    matrix_axes = ("iio",)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Muon(momentum=1), "less than 1"),
        (lambda: Muon(n_iterations=0), "positive integer"),
        (lambda: Muon().tree_init([X]), "Use it in a `Loop` or a `Trainer`"),
        (lambda: muon_arrays(mlp(), VECTORS, adam_for="*Conv"), "picks no layer"),
        (lambda: muon_arrays(Mislabelled(2), VECTORS), "'iio' for an array of 2 axes"),
    ],
)
def test_mistakes(mistake, message, on_numpy):
    with pytest.raises(ValueError, match=message):
        mistake()
