import importlib
import itertools
import pickle

import gin
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stackwise
from stackwise import config, fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError
from stackwise.compat import lookup, spellings
from stackwise.supervised import EvalTask, Loop, TrainTask, trainer_lib, training

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_old_names_are_the_new_objects():
    assert stackwise.math is fastmath
    assert stackwise.supervised.inputs.Inputs is stackwise.data.Inputs
    assert tl.ReversibleHalfResidualV2 is tl.ReversibleHalfResidual
    assert fastmath.device_count() == jax.local_device_count()
    assert fastmath.numpy.product(X[1]) == 60
    assert tl.tie_in(X, 3) == 3
    with pytest.raises(AttributeError, match=r"'stackwise\.layers' has no attribute 'Dence'"):
        tl.Dence  # noqa: B018


@pytest.mark.parametrize(("old", "new"), spellings.MODULES.items())
def test_old_module_paths_import(old, new):
    assert importlib.import_module(f"stackwise.{old}") is importlib.import_module(
        f"stackwise.{new}"
    )


def test_every_old_name_leads_somewhere():
    for path, names in spellings.NAMES.items():
        assert all(hasattr(lookup.module_at(path), name) for name in names)


def test_old_keywords():
    assert tl.ShiftRight(n_shifts=2)(X).tolist() == [[0, 0, 0], [0, 0, 3]]
    with pytest.raises(TypeError, match="both n_positions and its old form n_shifts"):
        tl.ShiftRight(n_shifts=2, n_positions=1)

    task = TrainTask(itertools.repeat((X,)), tl.Sum(), optimizers.SGD())
    eval_task = EvalTask([(X,)], [])
    loop = Loop(tl.Dense(1), task=task, eval_task=eval_task)
    assert (loop.tasks, loop.eval_tasks) == ([task], [eval_task])


def test_an_old_config_gets_the_axial_positions_that_it_asked_for():
    bindings = ["ReformerLM.axial_pos_shape = (4, 4)", "ReformerLM.d_axial_pos_embs = (1, 3)"]
    config.load_config(bindings=["import trax.supervised.inputs", *bindings])
    model = models.ReformerLM(5, d_model=4, d_ff=4, n_layers=1, n_heads=1)
    model.init(shapes.ShapeDtype((1, 16), np.int32))
    (layer,) = tl.find_layers(model, tl.AxialPositionalEncoding).values()
    assert [w.shape for w in layer.weights] == [(1, 4, 1, 1), (1, 1, 4, 3)]


def test_seeding_makes_new_layers_repeatable():
    def weights(seed):
        trainer_lib.init_random_number_generators(seed)
        return tl.Dense(2).init(shapes.signature(X))[0][0]

    assert_array_equal(weights(7), weights(7))
    assert not np.array_equal(weights(7), weights(8))


@pytest.mark.parametrize("name", ["layers.layer_configure", "models.model_configure"])
def test_the_second_definition_of_a_cell_wins(name):
    package, function = name.split(".")
    for width in (1, 2):

        def Cell(extra=0, width=width):
            return tl.Dense(width + extra)

        getattr(getattr(stackwise, package), function)(Cell)
    gin.parse_config(f"{package}.Cell.extra = 10")
    assert gin.get_configurable(f"trax.{package}.Cell")().name == "Dense_12"
    with pytest.raises(ValueError, match="already exists"):
        gin.external_configurable(lambda: 0, "Cell", module=f"trax.{package}")


def test_pickled_data_comes_back_and_code_does_not(tmp_path):
    training.pickle_to_file({"x": X}, path := tmp_path / "x.pkl.gz", gzip=True)
    assert_array_equal(training.unpickle_from_file(path, gzip=True)["x"], X)
    path.write_bytes(pickle.dumps(print))
    with pytest.raises(CheckpointError, match=r"builtins\.print"):
        training.unpickle_from_file(path)


@pytest.mark.parametrize(
    "code",
    [
        "from stackwise.layers.research.sparsity import ReversibleRandomPermute as P; P()",
        "type('Mine', (tl.RelativeAttention,), {})(False)",
        "models.ConfigurableTerraformer(8)",
        "stackwise.AsKeras(tl.Relu())",
        "optimizers.trainer.ReversibleSerialTrainer([], None, None)",
        "import stackwise.rl.task",
        "stackwise.rl.task",
        "from stackwise.tf_numpy import numpy",
        "optimizers.Trainer(tl.Sum(), optimizers.SGD(), adasum=True)",
    ],
)
def test_what_is_missing_says_so(code):
    with pytest.raises(NotImplementedError, match="not supported"):
        exec(code)


@pytest.mark.parametrize("statement", ["train.model = @trax.models.BERT", "import trax.rl"])
def test_a_config_is_told_what_is_missing(statement):
    with pytest.raises(config.ConfigError, match="is not supported"):
        config.load_config(bindings=[statement])


def test_the_private_mode_of_trax_is_the_public_one():
    layer = tl.Dropout(0.5)
    assert layer._mode == "train"
    layer._mode = "eval"
    assert_array_equal(layer(X), X)
