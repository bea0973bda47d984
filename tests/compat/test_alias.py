"""The alias changes the whole process, so each test has a process of its own."""

import textwrap

import pytest
from helpers import run_python

INSTALL = "import stackwise.compat; stackwise.compat.install()\n"


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0):
        arguments = map(textwrap.dedent, arguments)
        return run_python("-W", "error", *arguments, status=status, cwd=tmp_path)

    return run


def test_trax_is_stackwise_and_is_light_and_silent(python):
    code = """
        stackwise.compat.install()
        from trax.layers.assert_shape import assert_shape
        import trax.fastmath.numpy as np, trax.models.reformer.reformer, trax.supervised.inputs
        import trax.cli.main, trax.layers.research.efficient_attention as attention
        from trax import layers as tl, math
        from trax.layers import base, combinators as cb
        from trax.models.research import rezero
        import sys, trax

        assert trax is stackwise and tl is stackwise.layers and math is stackwise.fastmath
        assert tl.assert_shape is assert_shape and callable(assert_shape)
        assert attention.SelfAttention is tl.SelfAttention and rezero is stackwise.models.rezero
        assert isinstance(tl.Relu(), cb.Serial) and isinstance(tl.Relu(), base.Layer)
        assert sys.modules["trax.cli.main"] is sys.modules["stackwise.cli.main"]
        assert not {"jax", "tensorflow"} & set(sys.modules)
        assert trax.fastmath.index_add(np.zeros(3), 1, 2.0).tolist() == [0, 2, 0]
        assert np.reshape(np.clip(np.arange(3), a_min=1), newshape=(1, 3)).tolist() == [[1, 1, 2]]
    """
    result = python("-c", INSTALL + textwrap.dedent(code))
    assert (result.stdout, result.stderr) == ("", "")


def test_a_real_trax_is_shadowed_only_on_request(python, tmp_path):
    (tmp_path / "trax.py").write_text("IS_REAL = True")
    code = "import stackwise.layers, stackwise.compat, trax; assert trax.IS_REAL\n"
    assert "before `import trax`" in python("-c", code + INSTALL, status=1).stderr
    python("-c", INSTALL + "import trax; assert trax is stackwise")


def test_plain_gin_takes_the_configs_of_trax(python):
    code = """
        import gin, pytest

        @gin.configurable
        def Dense(n=0):  # Trax had not registered its own.
            return n

        gin.parse_config('''
            import trax.data
            import trax.supervised.inputs
            Adam.b1 = 0.5
            Dense.n = 3
            MLP.activation_fn = @trax.layers.Tanh
            ReformerLM.axial_pos_shape = (4, 4)
            ReformerLM.d_axial_pos_embs = (2, 2)
            make_inputs.train_stream = [@Dup()]
        ''')
        import trax

        assert Dense() == 3 and "Tanh" in str(trax.models.MLP())
        assert "AxialPositionalEncoding" in str(trax.models.ReformerLM(5, 4, n_layers=1))
        assert "trax.data.Dup" == gin.query_parameter("make_inputs.train_stream")[0].config_key[1]
        gin.parse_config("MLP.activation_fn = @trax.models.AtariCnn")
        with pytest.raises(NotImplementedError, match="AtariCnn is not supported"):
            trax.models.MLP()
    """
    python("-c", INSTALL + textwrap.dedent(code))


def test_run_gives_a_script_the_alias_and_deleting_one_file_restarts_it(python, tmp_path):
    (tmp_path / "course").mkdir()
    (tmp_path / "course" / "utils.py").write_text("from trax import layers as tl")
    script = """
        import itertools, os, sys
        import numpy as np, trax
        from trax.supervised import training
        from utils import tl

        def train():
            batches = itertools.repeat((np.ones((2, 3)), np.ones(2, int), np.ones(2)))
            task = training.TrainTask(batches, tl.CrossEntropyLoss(), trax.optimizers.Adam())
            model = tl.Serial(tl.Dense(2), tl.LogSoftmax())
            loop = training.Loop(model, task=task, output_dir=sys.argv[2])
            loop.run(2)
            return loop.step

        assert (__name__, sys.argv[1]) == ("__main__", "--steps")
        assert [train(), train()] == [2, 4]
        os.remove("out/model.pkl.gz")
        sys.exit(40 + train())
    """
    (tmp_path / "course" / "train.py").write_text(textwrap.dedent(script))
    python("-m", "stackwise", "run", "course/train.py", "--steps", "out", status=42)
    assert [path.name for path in (tmp_path / "out").glob("model*")] == ["model.pkl.gz"]


def test_run_takes_a_module_and_shows_its_errors_in_full(python, tmp_path):
    (tmp_path / "job.py").write_text("import trax.rl")
    errors = python("-m", "stackwise", "run", "-m", "job", status=1).stderr
    assert 'job.py", line 1' in errors
    assert "trax.rl is not supported" in errors
    assert "does not exist" in python("-m", "stackwise", "run", "other.py", status=2).stderr


@pytest.mark.parametrize(
    ("command", "checkpoint"),
    [(["train"], "model.safetensors"), (["run", "-m", "trax.trainer"], "model.pkl.gz")],
)
def test_train_takes_the_flags_and_files_of_trax(python, tmp_path, command, checkpoint):
    (tmp_path / "mine.py").write_text(
        "from trax import layers as tl\nActivation = tl.layer_configure(tl.Selu, name='Mine')"
    )
    config = """
        import trax.data
        import trax.models
        import trax.supervised.trainer_lib
        import mine

        n = 8
        sequence_copy_inputs.vocab_size = 6
        sequence_copy_inputs.batch_size = 4
        sequence_copy_inputs.train_length = %n
        sequence_copy_inputs.eval_min_length = 4
        sequence_copy_inputs.eval_max_length = %n
        multifactor.warmup_steps = 2
        train.inputs = @trax.data.sequence_copy_inputs
        train.model = @trax.models.TransformerLM
        train.eval_steps = 1
        TransformerLM.vocab_size = 6
        TransformerLM.d_model = %n
        TransformerLM.d_ff = %n
        TransformerLM.ff_activation = @trax.layers.Mine
        TransformerLM.mode = 'train'
    """
    (tmp_path / "copy.gin").write_text(textwrap.dedent(config))
    (tmp_path / "small.gin").write_text("TransformerLM.n_layers = 1\ntrain.steps = 9")
    flags = ["--config_file=copy.gin", "--config_file=small.gin", "--config=train.steps=2"]
    result = python("-Wignore", "-m", "stackwise", *command, *flags, "--output_dir=out")
    assert (tmp_path / "out" / checkpoint).is_file()
    assert "step      2" in result.stdout
    assert "n_layers = 1" in (tmp_path / "out" / "config.gin").read_text()
