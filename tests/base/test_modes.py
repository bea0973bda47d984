import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import models, shapes

X = np.ones((4, 50), np.float32)
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5]], np.int32)


def language_model(mode="train"):
    model = models.TransformerLM(7, 8, 8, 1, 2, max_len=8, dropout=0.5, mode=mode)
    model.init(shapes.signature(IDS))
    return model


def step_by_step(model, call=lambda model, ids: model(ids)):
    shifted = np.pad(IDS, [(0, 0), (1, 0)])[:, :-1]
    return np.concatenate([call(model, part) for part in np.split(shifted, [2, 3, 4], 1)], axis=1)


def test_an_eval_view_equals_a_model_built_in_eval_mode():
    model, reference = language_model(), language_model("eval")
    view = model.with_mode("eval")
    model.weights = reference.weights
    assert_array_equal(view(IDS), reference(IDS))
    assert not np.allclose(model(IDS), reference(IDS))
    assert str(view) == str(model)


def test_a_view_made_before_init_sees_the_later_weights_and_state():
    model = tl.Serial(tl.Dense(2), tl.BatchNorm(axis=0, momentum=0.0))
    view, x = model.with_mode("eval"), np.random.randn(8, 3).astype(np.float32)
    model.init(shapes.signature(x))
    assert_allclose(model(x), view(x), atol=1e-5)


@pytest.mark.parametrize("built_in", ["train", "eval", "predict"])
def test_a_predict_view_makes_its_own_caches(built_in):
    model = language_model(built_in)
    model(IDS)
    state = jax.tree.leaves(model.state)
    expected = model.with_mode("eval")(IDS)
    for _ in range(2):
        assert_allclose(step_by_step(model.with_mode("predict")), expected, atol=1e-5)
    assert all(a is b for a, b in zip(jax.tree.leaves(model.state), state, strict=True))


def test_init_on_a_view_empties_the_caches_and_keeps_the_weights():
    model = language_model()
    view, expected = model.with_mode("predict"), model.with_mode("eval")(IDS)
    for _ in range(2):
        view.init(shapes.signature(IDS[:, :1]))
        assert_allclose(step_by_step(view), expected, atol=1e-5)


def test_the_encoder_of_a_predict_view_sees_its_whole_source_each_time():
    model = models.Transformer(7, None, 8, 8, 1, 1, n_heads=2, max_len=8)
    model.init(shapes.signature((IDS, IDS)))
    logits = step_by_step(model.with_mode("predict"), lambda view, ids: view((IDS, ids))[0])
    assert_allclose(logits, model.with_mode("eval")((IDS, IDS))[0], atol=1e-5)


def test_a_layer_built_in_eval_mode_stays_so_in_a_training_model():
    model = tl.Branch(tl.Dropout(0.5, mode="eval"), tl.Dropout(0.5))
    for view in (model.with_mode("train"), model.with_mode("eval").with_mode("train")):
        frozen, trained = view(X)
        assert (frozen.min(), trained.min()) == (1, 0)


def test_a_model_built_wholly_in_eval_mode_can_train():
    assert tl.Serial(tl.Dropout(0.5, mode="eval")).with_mode("train")(X).min() == 0


def test_a_model_and_its_view_are_one_shared_layer():
    model = tl.Serial(tl.Dense(2), tl.Dropout(0.5))
    weights, _ = tl.Branch(model, model.with_mode("eval")).init(shapes.signature(X))
    assert len(jax.tree.leaves(weights)) == 2


def test_users_layers_switch_by_their_public_mode():
    class Marking(tl.Layer):
        def __init__(self, mode):
            super().__init__()
            self.mode, self.dropout = mode, tl.Dropout(0.5)

        def forward(self, x):
            return self.dropout(x) + (self.mode == "eval")

    assert_array_equal(Marking("train").with_mode("eval")(X), X + 1)
    assert Marking("reflect").with_mode("eval").mode == "reflect"


class PrivateMode(tl.Layer):
    def __init__(self, mode):
        super().__init__()
        self._mode = mode


class DerivedMode(tl.Layer):
    def __init__(self, mode):
        super().__init__()
        self._rate = 0.5 * (mode == "train")


def captured_mode(mode):
    return tl.Fn("Captured", lambda x: x * (mode == "train"))


@pytest.mark.parametrize("make", [PrivateMode, DerivedMode, captured_mode])
def test_a_privately_fixed_mode_is_reported(make):
    with pytest.warns(UserWarning, match=r"Serial/0\.\w+ cannot switch.*eval_model="):
        tl.Serial(make("train")).with_mode("eval")


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'evaluate'"):
        tl.Dropout().with_mode("evaluate")
