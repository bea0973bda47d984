import importlib
import itertools
import pickle

import gin
import jax
import numpy as np
import pytest
from helpers import make_loop, run_python
from numpy.testing import assert_allclose, assert_array_equal

import stackwise
from stackwise import config, fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError
from stackwise.compat import lookup, spellings
from stackwise.config.writing import bindings_text
from stackwise.supervised import EvalTask, Loop, TrainTask, lr_schedules, trainer_lib, training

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
        "tl.InfinitePositionalEncoding()",
        "from stackwise.layers.research.efficient_attention import LSHFF; LSHFF(8, 2)",
        "type('Mine', (tl.ReversibleRandomPermute,), {})()",
        "models.AtariCnn()",
        "from stackwise.data.tf_inputs import CreateMathQAInputs; CreateMathQAInputs()",
        "from stackwise.trax2keras import to_tensors; to_tensors(())",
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


UNSUPPORTED = """
import t5.data.preprocessors
import trax.rl.task
t5.data.preprocessors.denoise.noise_density = 0.15
RLTask.env = 'CartPole-v0'
split_tokens.max_tokens_per_segment = @preprocessors.random_spans_tokens_length()
other/make_inputs.train_stream = @trax.data.CreateMathQAInputs()
CreateMathQAInputs.train = False
"""


def test_a_config_fails_for_what_is_missing_only_when_that_is_used():
    config.load_config(bindings=[UNSUPPORTED, "Dense.n_units = 3"], allow_imports=False)
    saved = bindings_text()
    gin.clear_config()
    config.load_config(bindings=[saved], allow_imports=False)
    assert tl.Dense().name == "Dense_3"
    unsupported = pytest.raises(NotImplementedError, match="CreateMathQAInputs is not supported")
    with gin.config_scope("other"), unsupported:
        stackwise.data.make_inputs()


def test_so_it_is_with_plain_gin_under_the_alias_and_bad_sizes_wait_for_init():
    program = f"""
import stackwise.compat; stackwise.compat.install()
import gin, numpy as np, trax
from trax import layers as tl
from trax.layers import *
assert SparseFF is tl.SparseFF
gin.parse_config({UNSUPPORTED!r})
def problem(call, kind):
    try: call()
    except kind as error: return str(error)
with gin.config_scope("other"):
    assert "CreateMathQAInputs is not" in problem(trax.data.make_inputs, NotImplementedError)
assert "No module named" in problem(lambda: gin.parse_config("import trax.nothing"), ImportError)

ids, x = trax.shapes.ShapeDtype((1, 4), np.int32), trax.shapes.ShapeDtype((1, 4, 4))
model = trax.models.ReformerLM("train")
assert "Embedding_train_512" in str(model) and "Dense_train" in str(model)
attention, mask = tl.Attention(4, n_heads=3), trax.shapes.ShapeDtype((1, 1, 1, 4), bool)
for kind in (ValueError, tl.LayerError):
    assert "vocab_size must be a positive" in problem(lambda: model.init(ids), kind)
    assert "n_units must be a positive" in problem(lambda: tl.Dense(0).init(x), kind)
    assert "n_heads (3) must divide" in problem(lambda: attention.init((x, mask)), kind)
"""
    run_python("-c", program)


def test_a_misspelt_name_is_still_refused():
    with pytest.raises(config.ConfigError, match="nothing called 'RLTsak'"):
        config.load_config(bindings=["RLTsak.env = 1"])


def test_the_private_schedules_of_trax():
    sawtooth = lr_schedules._BodyAndTail(0.4, 2, 4, lr_schedules._CosineSawtoothTail(4, 0.1))
    recorded = [0, 0.2, 0.4, 0.4, 0.4, 0.35607, 0.25, 0.14393, 0.4, 0.35607]
    assert_allclose([sawtooth(step) for step in range(10)], recorded, atol=1e-5)
    schedule = lr_schedules.warmup_and_rsqrt_decay(5, 0.25)
    assert isinstance(schedule, lr_schedules._BodyAndTail)
    assert (schedule._body_value, schedule._body_start) == (0.25, 6)
    for options in ({}, {"tail_start": 3}):
        with pytest.raises(ValueError, match="tail_start"):
            lr_schedules._BodyAndTail(0.1, **options)


def test_the_private_members_of_the_loop_say_what_to_use_and_may_be_a_subclasss_own():
    loop = make_loop()
    with pytest.raises(AttributeError, match=r"Loop._run_one_step is not .*restore_best"):
        loop._run_one_step(0, False)
    loop._step = 3
    assert (loop._step, loop.step) == (3, 0)


@pytest.mark.parametrize(
    ("code", "class_in_trax"),
    [
        ("tl.Dense(-1)", tl.LayerError),
        ("tl.Attention(4, n_heads=3)", tl.LayerError),
        ("tl.Select([2], n_in=2)", tl.LayerError),
        ("tl.CategoryCrossEntropy(label_smoothing=2.0)", tl.LayerError),
        ("tl.Conv(2, 3)", TypeError),
        ("tl.Serial(tl.Dense(2), tl.Relu()).weights = 3", TypeError),
        ("tl.Serial(tl.Dense(2), tl.Relu()).weights = ()", ValueError),
        ("optimizers.Adam('a')", TypeError),
        ("tl.AssertShape('a?')", AssertionError),
        ("tl.LocallyConnected1d(2, 2, padding='SAME')", AssertionError),
        ("models.ReformerLM(5, pos_type='axial')", AssertionError),
        ("models.ReformerLM(5, n_layers=1, attention_type=[tl.SelfAttention] * 2)", AssertionError),
        ("stackwise.data.Parallel([iter], [1, 2])()", AssertionError),
        ("stackwise.data.vocab_size(vocab_file='none')", FileNotFoundError),
    ],
)
def test_a_bad_argument_raises_the_class_of_trax_and_a_value_error(code, class_in_trax):
    with pytest.raises(class_in_trax) as caught:
        exec(code)
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert "layer:" not in str(caught.value)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize(
    ("given", "usual"),
    [
        ("tl.Dense(4 / 2)", "tl.Dense(2)"),
        ("tl.Dense(np.array(2))", "tl.Dense(2)"),
        ("tl.Dropout(np.array(0.5))", "tl.Dropout(0.5)"),
        ("tl.Dropout(1.0, mode='eval')", "tl.Serial()"),
        ("models.MLP(np.array([2, 3]))", "models.MLP([2, 3])"),
        ("tl.PositionalEncoding(4, dropout_broadcast_dims=None)", "tl.PositionalEncoding(4)"),
        ("tl.PositionalEncoding(4, 0, (), False, 0.0, 100)", "tl.PositionalEncoding(4)"),
    ],
)
def test_what_trax_accepts_is_accepted(given, usual):
    x, outputs = np.ones((2, 4, 6), np.float32), []
    for layer in map(eval, (given, usual)):
        layer.init(shapes.signature(x), stackwise.fastmath.random.get_prng(0))
        outputs.append(layer(x))
    assert_array_equal(*outputs)


def test_a_schedule_ignores_the_arguments_of_factors_that_it_lacks():
    assert lr_schedules.multifactor("constant", warmup_steps=None, steps_per_decay=0)(1) == 0.1


def test_the_private_mode_of_trax_is_the_public_one():
    layer = tl.Dropout(0.5)
    assert layer._mode == "train"
    layer._mode = "eval"
    assert_array_equal(layer(X), X)
