import json
import math

import pytest
from helpers import evaluated_loop, logged, run_python, saved_step

import stackwise
from stackwise import cli


def write_run(folder, config, losses=(3, 1, 2)):
    folder.mkdir()
    (folder / "config.gin").write_text(config)
    lines = [
        {"step": 10 * i, "train/learning_rate": 0.1, "eval/loss": x, "eval/accuracy": i / 10}
        for i, x in enumerate(losses, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    return folder


def test_the_command_shows_what_differs_beside_the_last_and_the_best_metrics(tmp_path, capsys):
    a = write_run(tmp_path / "a", "# x = 1\nsame.x = 'a = b'\nMLP.widths = \\\n    (1,\n     2)\n")
    b = write_run(tmp_path / "b", "same.x='a = b'\nMLP.widths = (3,)\nDATA = 'x'\n", [0.5, 0.25])
    (a / "lowest_loss.safetensors").touch()
    assert cli.main(["compare", str(a), str(b)]) == 0
    assert capsys.readouterr().out.replace(".0000", "").split() == (
        """
                                    a       b
        --------------------------  ------  ------
        DATA                        -       'x'
        MLP.widths                  (1, 2)  (3,)
        last: step                  30      20
        last: eval/loss             2       0.2500
        last: eval/accuracy         0.3000  0.2000
        lowest_loss: step           20      -
        lowest_loss: eval/loss      1       -
        lowest_loss: eval/accuracy  0.2000  -
        """.split()  # noqa: SIM905
    )


def test_the_best_steps_are_those_of_the_checkpoints(tmp_path):
    options = {"checkpoint_low_metric": "loss", "checkpoint_high_metric": "train/loss"}
    evaluated_loop(output_dir=tmp_path, eval_at=lambda step: True, **options).run(6)
    metrics = stackwise.compare(tmp_path).metrics
    assert metrics["last"]["eval/loss"] == [logged(tmp_path)[-1]["eval/loss"]]
    for name in ("lowest_loss", "highest_train_loss"):
        assert metrics[name]["step"] == [saved_step(tmp_path, name)]


def test_runs_that_diverged_or_have_only_begun(tmp_path):
    a, b = write_run(tmp_path / "a", "", [None, 2, 2, None]), write_run(tmp_path / "b", "", [])
    (a / "lowest_loss.pkl.gz").touch()
    comparison = stackwise.compare(a, b)
    assert math.isnan(comparison.metrics["last"]["eval/loss"][0])
    assert comparison.metrics["lowest_loss"]["step"] == [20, None]
    assert str(comparison).endswith("No setting in config.gin differs.")


def test_a_setting_from_python_is_not_taken_to_be_the_same(tmp_path):
    config = "# Set from Python, and so missing here: a.b, c.d\n"
    runs = [write_run(tmp_path / name, config) for name in "ab"]
    assert stackwise.compare(*runs).settings["c.d"] == ["(from Python)"] * 2


@pytest.mark.parametrize("n_runs", [3, 30])
def test_long_values_and_many_runs_fit_the_width_and_lose_nothing(n_runs, tmp_path):
    configs = [f"DATA = '{'§' * 100}{i}'\nAdam.b1 = 0.{i}\n" for i in range(n_runs)]
    runs = [write_run(tmp_path / f"run{i}", config) for i, config in enumerate(configs)]
    table = stackwise.compare(*runs).table(width=60)
    assert max(map(len, table.splitlines())) <= 60
    assert table.count("§") == 100 * n_runs
    assert any(line.startswith("run2 ") for line in table.splitlines()) == (n_runs == 30)


def test_it_imports_neither_jax_nor_what_a_config_names_and_prints_no_escape_code(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    write_run(tmp_path / "a", "import mine\ntrain.model = @mine.Model\n")
    write_run(tmp_path / "b", "train.model = '\x1b[31m'\n")
    code = "import sys; sys.modules['jax'] = None; from stackwise.cli import main; sys.exit(main())"
    out = run_python("-c", code, "compare", "a", "b", cwd=tmp_path).stdout
    assert "@mine.Model  '\\x1b[31m'" in out


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither config\.gin .* Give the folder of a run"):
        stackwise.compare(tmp_path)
    with pytest.raises(ValueError, match="nothing to compare"):
        stackwise.compare()
