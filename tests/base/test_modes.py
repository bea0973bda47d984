import pickle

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
    assert tl.Chunk(tl.Dropout(0.5, mode="eval"), 2).with_mode("train")(X).min() == 0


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


def test_init_on_a_view_does_not_let_a_parent_rescale_trained_weights():
    class Halving(tl.Serial):
        def init_weights_and_state(self, input_signature):
            super().init_weights_and_state(input_signature)
            self.weights = jax.tree.map(lambda w: w / 2, self.weights)

    model, signature = Halving(tl.CausalAttention(4)), shapes.ShapeDtype((1, 2, 4))
    before, _ = model.init(signature)
    model.with_mode("predict").init(signature)
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, before, model.weights))


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_view_reaches_layers_that_are_called_through_a_closure(is_listed):
    dropout = tl.Dropout(0.5)
    model = tl.Fn("Closure", lambda x: dropout(x))
    model._sublayers = [dropout] * is_listed
    assert_array_equal(model.with_mode("eval")(X), X)
    assert model(X).min() == 0


def test_a_stored_method_belongs_to_the_view():
    class Delegating(tl.Layer):
        def __init__(self):
            super().__init__()
            self.mode, self.forward = "train", self.report

        def report(self, x):
            return self.mode

    assert Delegating().with_mode("eval")(X) == "eval"


def test_a_predict_view_shares_the_running_statistics_of_a_users_layer():
    class RunningSum(tl.Layer):
        def __init__(self):
            super().__init__()
            self.mode = "train"

        def init_weights_and_state(self, input_signature):
            self.state = 0.0

        def forward(self, x):
            if self.mode == "train":
                self.state += x
            return self.state

    model = tl.Serial(RunningSum())
    view = model.with_mode("predict")
    model.init(shapes.signature(1.0))
    model(2.0)
    assert view(1.0) == 2
    view.init(shapes.signature(1.0))
    model(3.0)
    assert view(1.0) == 5


def test_a_view_pickles():
    view = language_model().with_mode("predict")
    assert_array_equal(pickle.loads(pickle.dumps(view))(IDS), view(IDS))


@pytest.mark.parametrize("mode", ["trian", "Train", "training"])
def test_a_misspelt_mode_gets_a_warning(mode):
    with pytest.warns(UserWarning, match="Did you mean 'train'"):
        tl.Dropout(0.5, mode=mode)


def test_a_predict_view_is_told_to_make_the_caches_under_a_cond():
    x = np.random.default_rng(0).standard_normal((1, 2, 4), np.float32)
    always = tl.Fn("Always", lambda x: np.True_)
    model = tl.Serial(tl.Dup(), tl.Cond(always, tl.CausalAttention(4, mode="eval")))
    model.init(shapes.signature(x))
    view = model.with_mode("predict")
    with pytest.raises(tl.LayerError, match="Call `init` on the predict view"):
        view(x[:, :1])
    view.init(shapes.signature(x))
    assert_allclose(np.concatenate([view(x[:, :1]), view(x[:, 1:])], 1), model(x), atol=1e-6)
