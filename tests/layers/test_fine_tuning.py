import jax
import numpy as np
import pytest
from helpers import X, fitting, make_loop
from numpy.testing import assert_allclose, assert_equal

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.distributed import FullyShard
from stackwise.optimizers import SGD, AdamW


def make_model():
    model = tl.Serial(tl.Dense(4), [[tl.Dense(4), tl.Tanh()] for _ in range(4)], tl.Dense(2))
    model.init(shapes.signature(X), rng=jax.random.PRNGKey(0))
    return model


def changed(model, before):
    pairs = zip(model.weights, before, strict=True)
    return [i for i, (a, b) in enumerate(pairs) if a and not np.array_equal(a[0], b[0])]


@pytest.mark.parametrize("options", [{}, {"n_devices": 4, "sharding": FullyShard()}])
def test_frozen_weights_keep_their_bits_and_have_no_slots(options, tmp_path, monkeypatch):
    monkeypatch.setattr("stackwise.rewriting.repeats.MIN_BLOCKS", 2)

    def build(folder=None):
        model = tl.freeze(make_model(), ["0", "1", "3"])
        return make_loop(model, optimizer=AdamW(0.1), output_dir=folder, **fitting(options))

    straight, before = build(), make_model().weights
    straight.run(4)
    assert changed(straight.model, before) == [5, 7, 9]
    assert [bool(slots) for slots in straight.tasks[0].optimizer.slots] == [False] * 6 + [True] * 6
    for _ in range(2):
        loop = build(tmp_path)
        loop.run(2)
    assert_equal(*jax.device_get((loop.model.weights, straight.model.weights)))


def test_the_rest_gets_its_usual_gradient():
    frozen, plain = tl.freeze(make_model(), "3"), make_model()
    for model in (frozen, plain):
        make_loop(model, optimizer=SGD(0.5)).run(1)
    assert_allclose(frozen.weights[0][0], plain.weights[0][0], atol=1e-7)


def test_freezing_takes_effect_in_the_middle_of_a_run():
    model = tl.freeze(make_model(), "0")
    loop = make_loop(model, optimizer=AdamW(0.1))
    loop.run(3)
    before = model.weights
    tl.unfreeze(tl.freeze(model), "0")
    loop.run(3)
    assert changed(model, before) == [0]


def test_lora_starts_as_the_model_trains_only_itself_and_merges():
    model = make_model()
    adapted = tl.with_lora(model, ["0", "*Dense_2"], rank=2, alpha=6)
    assert_allclose(adapted(X), model(X), atol=1e-7)
    assert adapted.summary().n_trainable == (4 * 2 + 2 * 4) + (4 * 2 + 2 * 2)
    make_loop(adapted, optimizer=AdamW(0.1)).run(3)
    (w, b), (down, up) = adapted.weights[0]
    assert_equal(jax.device_get((w, b)), jax.device_get(model.weights[0]))
    merged = tl.with_lora_merged(adapted)
    assert str(merged) == str(model)
    assert_allclose(merged.weights[0][0], w + 3 * np.asarray(down) @ up, atol=1e-6)
    assert_allclose(merged(X), adapted(X), atol=1e-5)
    assert np.abs(merged(X) - model(X)).max() > 0.01


def test_replacing_keeps_the_other_weights_and_the_original():
    model = make_model()
    before = model.weights
    new = tl.with_replaced(model, "*Dense_2", lambda: tl.Dense(3))
    assert (new(X).shape, model(X).shape) == ((16, 3), (16, 2))
    assert_equal(*jax.device_get((new.weights[:-1], before[:-1])))
    make_loop(new, optimizer=AdamW(0.1)).run(1)
    assert changed(model, before) == []


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda model: tl.freeze(model, ["0", "Dense"]), "'Dense' picks no layer"),
        (lambda model: make_loop(tl.freeze(model)), "All the weights are frozen"),
        (lambda model: tl.with_lora(model, "*Tanh"), "no `Dense`"),
        (lambda model: tl.with_lora(tl.with_lora(model)), "adapters already"),
        (lambda model: tl.with_replaced(model, "0", tl.Add), "1 input.* has 2"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(ValueError, match=message):
        act(make_model())


def test_rotary_positions_are_complex_rotations(backend):
    x = np.random.default_rng(0).standard_normal((2, 5, 6), np.float32)
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(
        1j * np.outer(range(5), 50 ** -(np.arange(3) / 3))
    )
    assert_allclose(
        tl.RotaryPositions(50.0)(x), np.concatenate([turned.real, turned.imag], -1), atol=1e-5
    )


def test_llama_predicts_step_by_step_from_a_cache_of_shared_heads(backend):
    ids = np.random.default_rng(0).integers(0, 9, (2, 5), np.int32)
    model = models.Llama(9, d_model=16, d_ff=8, n_layers=1, n_heads=4, n_kv_heads=2, max_len=5)
    model.init(shapes.signature(ids))
    view = model.with_mode("predict")
    steps = [view(ids[:, part]) for part in (slice(3), slice(3, 4), slice(4, 5))]
    assert_allclose(np.concatenate(steps, 1), model(ids), atol=1e-5)
    assert {x.shape for x in jax.tree.leaves(view.state) if np.ndim(x)} == {(2 * 2, 5, 4)}


def test_tied_logits_train_the_one_table():
    table, ids = tl.Embedding(5, 3), np.array([1, 4])
    model = tl.Serial(table, tl.TiedLogits(table))
    weights, state = model.init(shapes.signature(ids))
    (found,) = jax.tree.leaves(
        jax.grad(lambda w: model.pure_fn(ids, w, state, None)[0].sum())(weights)
    )
    assert_allclose(found, jax.grad(lambda w: (w[ids] @ w.T).sum())(weights[0]), atol=1e-6)


@pytest.mark.parametrize("i", [0, 1])
def test_ids_out_of_range_get_a_warning(i):
    ids = [np.ones((2, 4), np.int32) for _ in range(2)]
    ids[i][0, 0] = 7 + i
    model = models.Transformer(7, 8, 4, 4, 1, 1, n_heads=1)
    with pytest.warns(UserWarning, match="In step 1: ") as caught:
        make_loop(model, [tuple(ids)], tl.CategoryCrossEntropy()).run(1)
    found = [str(warning.message) for warning in caught if "Embedding" in str(warning.message)]
    assert len(found) == 1
    assert f"Embedding_{7 + i}_4 got ids outside 0 to {6 + i}" in found[0]


@pytest.mark.parametrize(("n", "n_frozen"), [(0, 7), (1, 5), (3, 1)])
def test_all_before_the_last_blocks_is_frozen(n, n_frozen):
    blocks = [tl.Serial(tl.Dense(4), tl.BatchNorm(0), name="Block") for _ in range(3)]
    model = tl.freeze_all_but_last(tl.Serial(tl.Dense(4), blocks, tl.Dense(2)), n)
    leaves = [layer for layer in tl.find_layers(model).values() if not layer.sublayers]
    assert [x.own_weights.is_frozen for x in leaves] == [i < n_frozen for i in range(8)]
    assert [x.own_state.is_frozen for x in leaves[2::2]] == [i < n_frozen for i in (2, 4, 6)]
    with pytest.raises(ValueError, match="from 0 to the 3 layers picked; got 4"):
        tl.freeze_all_but_last(model, 4)
