import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.numpy
from helpers import logged, saved_step
from numpy.testing import assert_equal

from stackwise import config, process
from stackwise.cli.commands import COMMANDS
from stackwise.fastmath.settings import optimizations_are_on

# Warnings are part of what the command prints.
pytestmark = pytest.mark.filterwarnings("always::UserWarning")


def eval_losses(folder):
    return [line["eval/loss"] for line in logged(folder)]


def arrays(folder):
    return safetensors.numpy.load_file(Path(folder, "model.safetensors"))


def test_train_then_generate_without_the_data(stackwise):
    status, output, errors = stackwise("train", "tiny.gin", "--data", "abc.txt")
    assert (status, errors) == (0, "")
    assert "\x1b" not in output
    Path("abc.txt").unlink()
    arguments = ("generate", "runs/tiny-abc", "--prompt", "é cd", "--max-tokens", "12")
    assert stackwise(*arguments, "--temperature", "0") == (0, "é cdefg abcdefg \n", "")
    samples = [stackwise(*arguments, "--temperature", "9", "--seed", seed) for seed in "112"]
    assert samples[0] == samples[1] != samples[2]


def test_steps_is_a_total_and_the_saved_config_repeats_the_run(stackwise):
    stackwise("train", "tiny.gin", "--steps", "3", "--output-dir", "resumed")
    assert "Resuming from step 3" in stackwise(
        "train", "tiny.gin", "--steps", "6", "--output-dir", "resumed"
    )[1]  # fmt: skip
    assert stackwise("train", "resumed/config.gin", "--output-dir", "repeated")[::2] == (0, "")
    assert_equal(arrays("repeated"), arrays("resumed"))
    status, output, _ = stackwise("train", "tiny.gin", "--steps", "6", "--output-dir", "resumed")
    assert (status, "reached already" in output) == (0, True)


def test_changed_and_unused_settings_get_a_warning(stackwise):
    stackwise("train", "tiny.gin", "--steps", "1")
    bindings = (
        "--gin",
        "Dropout.rate=0.2",
        "--gin",
        "Adam.b1=0.5",
        "--gin",
        "AdamW.learning_rate=1",
    )
    _, _, errors = stackwise("train", "tiny.gin", "--steps", "2", *bindings)
    assert "AdamW.learning_rate had no effect" in errors
    assert "- Dropout.rate = 0.1" in errors
    assert "+ Dropout.rate = 0.2" in errors
    assert "warning: <Adam.b1=0.5>:1: Adam.b1 had no effect" in errors


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Dense.n_units", "Dense.units", "tiny.gin:11: Dense has no parameter 'units'"),
        ("rate = 0.1", "rate = 1.5", "tiny.gin:10: rate must be at least 0 and below 1; got 1.5"),
        ("length = 8", "length = '8'", "tiny.gin:4: length must be a positive integer"),
        ("steps = 40", "steps = 4e1", "tiny.gin:15: steps must be a whole number"),
        ("Dense.n_units = 256", "", "tiny.gin:7: model/Dense needs a value for n_units"),
        ("constant.value = 0.1", "", "tiny.gin:13: constant needs a value for value"),
        ("@Dropout()", "@Dropout", "tiny.gin:7: A combinator's sublayers must be layers"),
        (
            "@Dropout()",
            "@Serial()",
            "tiny.gin:7: @Serial() is built from a binding that contains it",
        ),
        (
            "@Dropout()",
            "@Flatten(), @ShiftRight(), @PositionalEncoding()",
            "tiny.gin:7: ValueError: Expected [batch, length, depth]",
        ),
        ("value = 0.1", "value = '1e-3'", "tiny.gin:14: value must be a number"),
        (
            "= 40",
            "= 1\ntrain.callbacks = [@EarlyStopping]\nEarlyStopping.metric = 'losses'",
            "tiny.gin:17: ",
        ),
        ("@AdamW", "'AdamW'", "tiny.gin:12: optimizer must be of the type Optimizer"),
        ("%DATA", "'absent.txt'", "tiny.gin:3: absent.txt does not exist"),
        ("train.model = @model/Serial", "", "tiny.gin: train.model must be set"),
    ],
)
def test_a_mistake_in_a_config_gets_one_message_with_its_line(stackwise, old, new, message):
    Path("tiny.gin").write_text(Path("tiny.gin").read_text().replace(old, new))
    status, _, errors = stackwise("train", "tiny.gin")
    assert status == 1
    assert errors.startswith("error: tiny.gin")
    assert message in errors
    assert len(errors.splitlines()) <= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "quikstart"], "Did you mean 'quickstart'?"),
        (["train", "tiny.gin", "--steps", "0"], "at least 1"),
        (["train", "tiny.gin", "--data", "absent.txt"], "absent.txt does not exist"),
        (["train", "tiny.gin", "--data", "abc.txt", "--label-column", "y"], "%LABEL_COLUMN"),
        (["train", "tiny.gin", "--data", "abc.txt", "--gin", "text_inputs.path=None"], "%DATA"),
        (["train", "tiny.gin", "--gin", "Dropout.rate"], "<Dropout.rate>:1: "),
        (["train", "tiny.gin", "--output-dir", "abc.txt"], "abc.txt"),
        (["generate", "."], "model.safetensors does not exist"),
        (["generate", ".", "--temperature", "nan"], "at least 0"),
        ([], "COMMAND"),
    ],
)
def test_a_mistake_on_the_command_line_gets_a_message(stackwise, arguments, message):
    status, _, errors = stackwise(*arguments)
    assert status in (1, 2)
    assert message in errors
    assert "Traceback" not in errors


def test_generate_imports_nothing_unless_allowed(stackwise):
    Path("tiny.gin").write_text("import json\n" + Path("tiny.gin").read_text())
    stackwise("train", "tiny.gin", "--steps", "1")
    assert "--allow-imports" in stackwise("generate", "runs/tiny")[2]
    assert stackwise("generate", "runs/tiny", "--allow-imports", "--max-tokens", "1")[0] == 0


def test_configs_lists_each_shipped_file(stackwise):
    names = [line.split()[0] for line in stackwise("configs")[1].split("\n\n")[0].splitlines()]
    assert names == list(config.shipped_configs())
    assert names == sorted(
        path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.gin")
    )


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_bar_with_loss_speed_and_time_left(stackwise):
    import pty

    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "stackwise", "train", "tiny.gin", "--steps", "1000000"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}
    shown = b""
    with subprocess.Popen(command, stdout=terminal, env=environment) as process:
        os.close(terminal)
        try:
            while not re.search(
                rb"step \d+/1000000 [^\n]* loss [\d.]+  [\d.]+ steps/s \d+:\d\d", shown
            ):
                shown += os.read(reader, 4096)
                assert 0 < len(shown) < 100_000
        finally:
            process.kill()
            os.close(reader)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "highest_loss"),
    # A model that knew only how common each byte is would have a loss of about 3.2, and one that
    # gave every passage the same embedding, 0.5.
    [("quickstart", 400, 2.7), ("skipping_lm", 400, 2.7), ("siamese", 600, 0.42)],
)
def test_shipped_configs_learn(stackwise, name, steps, highest_loss):
    status, _, errors = stackwise("train", name, "--steps", str(steps))
    assert (status, errors) == (0, "")
    losses = eval_losses(f"runs/{name}")
    assert losses[-1] < highest_loss < losses[0]


def test_the_siamese_towers_share_their_weights(stackwise):
    stackwise("train", "siamese", "--steps", "1")
    assert {name[:9] for name in arrays("runs/siamese") if name.startswith("w")} == {"weights/0"}


@pytest.mark.slow
def test_char_lm_learns(stackwise):
    assert stackwise("train", "char_lm", "--steps", "300")[::2] == (0, "")
    assert eval_losses("runs/char_lm")[-1] < 2.2


@pytest.mark.slow
def test_modern_lm_learns_and_writes_beyond_its_context(stackwise):
    smaller = ["Llama.n_layers=2", "Llama.d_model=32", "Llama.d_ff=64", "PrintSample.max_tokens=0"]
    flags = [f"--gin={binding}" for binding in smaller]
    assert stackwise("train", "modern_lm", "--steps", "80", *flags)[::2] == (0, "")
    assert eval_losses("runs/modern_lm")[-1] < 2.9  # Knowing how common each byte is gives 3.2.
    status, text, errors = stackwise("generate", "runs/modern_lm", "--prompt=a", "--max-tokens=70")
    assert (status, errors, len(text) > 64) == (0, "", True)


def test_a_run_does_not_go_on_without_its_data(stackwise):
    stackwise("train", "tiny.gin", "--steps", "1", "--data", "abc.txt", "--output-dir", "run")
    status, _, errors = stackwise("train", "tiny.gin", "--steps", "2", "--output-dir", "run")
    assert (status, "abc.txt. Pass --data" in errors) == (1, True)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], ["tune_allocator", "cache_compilations"]),
        (["--no-tune-allocator"], ["cache_compilations"]),
        (["--no-compilation-cache"], ["tune_allocator"]),
        (["--no-optimizations"], []),
    ],
)
def test_the_command_sets_up_its_process_unless_told_not_to(
    stackwise, monkeypatch, flags, settings
):
    made = []
    for name in ("tune_allocator", "cache_compilations"):
        monkeypatch.setattr(f"stackwise.{name}", lambda name=name: made.append(name))
    stackwise("train", "missing.gin", *flags)
    assert made == settings
    assert optimizations_are_on() == bool(settings)


def test_a_cache_folder_that_cannot_be_made_gets_a_warning(stackwise, monkeypatch):
    monkeypatch.setattr("stackwise.cache_compilations", process.cache_compilations)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "abc.txt")  # A file, so not even root can make it there.
    status, _, errors = stackwise("train", "tiny.gin", "--steps", "1")
    (warning,) = errors.splitlines()
    assert re.match("warning: Compiled programs will not be kept: .*abc.txt", warning)
    assert "--no-compilation-cache" in warning
    assert (status, saved_step("runs/tiny")) == (0, 1)


def test_a_new_command_needs_only_its_registration(stackwise, monkeypatch):
    command = SimpleNamespace(
        SUMMARY="halve a number",
        COMPUTES=False,
        add_arguments=lambda parser: parser.add_argument("number"),
        main=lambda arguments: print(float(arguments.number) / 2),
    )
    monkeypatch.setitem(COMMANDS, "halve", command)
    assert stackwise("halve", "3") == (0, "1.5\n", "")
    assert re.search("halve +halve a number", stackwise("--help")[1])
    assert stackwise("halve", "x") == (1, "", "error: could not convert string to float: 'x'\n")
