"""What layers declare, and that nothing goes by their names instead."""

import numpy as np
import pytest

from stackwise import distributed, fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.base.equality import runs_on_any_backend
from stackwise.base.paths import predicts_next_token
from stackwise.supervised import Loop, TrainTask, decoding

X, Y = np.ones((4, 3), np.float32), np.array([0, 1, 0, 5], np.int32)


def test_a_subclass_keeps_promises_only_while_it_adds_no_method():
    class Wide(tl.Dense):
        def __init__(self):
            super().__init__(64)

    class Noting:
        def forward(self, x):
            return x

    class Overriding(Wide):
        def forward(self, x):
            return x

    class Mixed(Noting, tl.Dense):
        pass

    class Declaring(Overriding):
        traits = tl.Traits(is_pure=True)

    assert Wide.traits == tl.Dense.traits
    assert Overriding.traits == Mixed.traits == tl.Traits()
    assert Declaring.traits.is_pure


def test_a_subclass_keeps_the_facts_that_are_no_promises():
    class Mine(tl.BatchNorm):
        def forward(self, x):
            return super().forward(x)

    assert Mine.traits == tl.Traits(state="fixed", has_running_statistics=True)


def test_a_users_initializer_runs_on_the_backend_in_use():
    def initializer(shape, rng):
        return fastmath.numpy.zeros(shape).at[0].set(1.0)  # Only JAX has `at`.

    layer = tl.Dense(2, kernel_initializer=initializer)
    assert runs_on_any_backend(tl.Dense(2))
    assert not runs_on_any_backend(tl.Serial(layer))
    assert layer.init(shapes.signature(X))[0][0].tolist() == [[1, 1], [0, 0], [0, 0]]


def test_a_layer_shifts_its_input_if_it_says_so_whatever_its_name():
    def shifted_by(layer):
        return not predicts_next_token(tl.Serial(layer, models.GPT2(5, n_layers=1)))

    assert shifted_by(tl.ShiftRight())
    assert shifted_by(tl.Fn("Delay", lambda x: x, traits=tl.Traits(shifts_input=True)))
    assert not shifted_by(tl.Fn("ShiftRightMargin", lambda x: x))


def test_batches_are_checked_by_what_the_loss_declares():
    def loop_with(name, traits, *last):
        loss = tl.Fn(name, lambda x, y: x.mean(), traits=traits)
        Loop(tl.Serial(tl.Dense(2), last), TrainTask([(X, Y)], loss, optimizers.SGD())).run(1)

    loop_with("CrossEntropyLoss", None)
    with pytest.warns(UserWarning, match="Mine got targets other than"):
        loop_with("Mine", tl.Traits(cross_entropy_of="logits"))
    with pytest.warns(UserWarning, match="Mine got targets|not log-probabilities") as caught:
        loop_with("Mine", tl.Traits(cross_entropy_of="log_probs"), tl.Fn("LogSoftmax", abs))
    assert len(caught) == 2


def test_tensor_parallelism_finds_residual_blocks_by_their_trait(all_devices):
    def specs(block):
        task = TrainTask([(X, Y % 2)], tl.CategoryCrossEntropy(), optimizers.SGD())
        model = tl.Serial(tl.Dense(4), block)
        Loop(model, task, mesh={"model": 2}, sharding=distributed.TensorParallel())
        return [tuple(w.sharding.spec) for w in fastmath.tree_leaves(block.weights)[::2]]

    def block(**traits):
        layer = tl.Serial(tl.Branch([], [tl.Dense(8), tl.Dense(4)]), tl.Add())
        layer.traits = layer.traits.replace(**traits)
        return layer

    assert specs(block()) == [(None, "model")] * 2
    assert specs(block(is_residual=True)) == [(None, "model"), ("model",)]
    assert specs(tl.Residual(tl.Dense(8), tl.Dense(4))) == [(None, "model"), ("model",)]


def test_generate_sizes_the_cache_of_a_users_layer():
    class Sized(tl.Layer):
        traits = tl.Traits(has_sized_cache=True)

        def fit_cache_to(self, n_positions):
            sizes.append(n_positions)

        def forward(self, x):
            return x

    sizes, model = [], tl.Serial(tl.ShiftRight(), tl.Embedding(5, 5), Sized())
    model.init(shapes.ShapeDtype((1, 4), np.int32))
    decoding.generate(model, [[1, 2]], max_new_tokens=20)
    assert sizes[-1] == 22


def test_traits_that_cannot_be_right_are_refused():
    with pytest.raises(ValueError, match="state must be one of"):
        tl.Traits(state="cached")
    with pytest.raises(TypeError, match="must be like `Traits"):
        type("Mine", (tl.Layer,), {"traits": {"is_pure": True}})
    with pytest.raises(TypeError, match="must be like `OptimizerTraits"):
        type("Mine", (optimizers.SGD,), {"traits": tl.Traits()})
