"""Checks the benchmark's arithmetic on invented samples, and that two contenders agree."""

import dataclasses
import importlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1]))  # The benchmarks are not installed.

from benchmarks import measures, runner
from benchmarks.__main__ import main
from benchmarks.agreement import disagreements
from benchmarks.architectures import GPT, LSTM, MLP, ConvNet
from benchmarks.contenders import import_contender
from benchmarks.report import report, rounded
from benchmarks.results import Results, Run, Sample
from benchmarks.targets import TARGETS
from benchmarks.workloads import WORKLOADS, Workload, workloads_on


def samples(workload, contender, name, *values):
    return [Sample(workload, contender, {name: value}) for value in values]


def run_of(*groups, cores="2"):
    return Run("command", "abc", {"cores": cores}, [sample for group in groups for sample in group])


def with_every_value(workload, contender, step, **losses):
    values = {"step": step, "start": 1.0, "peak_memory": 3e8, **losses}
    return [Sample(workload, contender, values)]


def rows(*groups):
    return report(Results([run_of(*groups)])).splitlines()


def test_a_speed_is_the_ratio_of_medians():
    lines = rows(
        with_every_value("mlp", "stackwise", 1e-3),
        with_every_value("mlp", "stackwise", 9e-3),
        with_every_value("mlp", "stackwise", 2e-3),
        with_every_value("mlp", "jax", 5e-3),
        with_every_value("mlp", "torch", 1e-3),
    )
    assert "| mlp: speed over JAX + optax | at least 2 | 2.50 | met |" in lines
    assert "| mlp: speed over PyTorch | at least 1 | 0.500 | **missed** |" in lines
    assert "| mlp | Stackwise | 2.00 (1.00-9.00) | 1.00 | 300 |  |" in lines
    assert f"Not measured: {len(TARGETS) - 2} of the {len(TARGETS)} targets." in lines


def test_an_upper_bound_is_met_from_below():
    sizes = {"ordinary": 100e6, "remat": 25e6, "reversible": 26e6}
    text = "\n".join(rows([Sample("memory-depth", "stackwise", sizes)]))
    assert "remat over ordinary blocks | at most 0.25 | 0.250 | met |" in text
    assert "reversible over ordinary blocks | at most 0.25 | 0.260 | **missed** |" in text


def test_the_count_of_weights():
    model = GPT(2, d_model=8, n_heads=2, length=4, vocab_size=5)
    assert model.n_weights() == sum(w.size for w in model.weights(np.random.default_rng(0)))


def test_the_default_run_measures_every_target():
    needed = {q[:2] for t in TARGETS for q in (t.numerator, t.denominator) if q is not None}
    assert needed <= set(runner.schedule(workloads_on("cpu"), None, n_rounds=1))


def test_the_gemm_share_uses_the_best_rate_of_its_own_invocation():
    flops = 6 * 32 * (64 * 64 + 64 * 10)
    fast = run_of(samples("gemm", "jax", "flops", 1e9, 2e9), samples("mlp", "jax", "step", 1e-3))
    slow = run_of(samples("gemm", "jax", "flops", 1e9), samples("mlp", "jax", "step", 2e-3))
    summary = Results([fast, slow]).summary("mlp", "jax", "gemm_share")
    assert summary == pytest.approx([flops / 2e6] * 3)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (ConvNet(), 28 * 28 * 9 * 16 + 14 * 14 * 9 * 16 * 32 + 7 * 7 * 32 * 128 + 128 * 10),
        (LSTM(), 64 * (2 * 256 * 512 + 128 * 65)),
        (GPT(), 64 * (4 * (4 * 128 * 128 + 2 * 128 * 512) + 128 * 65) + 4 * 2 * 64 * 64 * 128),
    ],
)
def test_multiplications(model, expected):
    assert model.multiplications() == expected


def test_rounding():
    assert [rounded(x) for x in (0, 0.04123, 7.0, 1602.4)] == ["0", "0.0412", "7.00", "1,602"]


def test_merging_pools_rounds_and_counts_an_invocation_once(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    Results([run_of(samples("gpt", "jax", "step", 1.0, 2.0))]).write(first)
    Results([run_of(samples("gpt", "jax", "step", 6.0))]).write(second)
    assert Results.read([first, second, first]).summary("gpt", "jax", "step") == (2.0, 1.0, 6.0)


def test_results_from_different_hardware_are_not_merged():
    with pytest.raises(ValueError, match=r"differ in cores \(2 and 8\)"):
        Results([run_of(cores="2"), run_of(cores="8")])


def test_contenders_are_interleaved_and_take_turns_to_go_first():
    jobs = runner.schedule(["lstm", "memory-depth"], ["stackwise", "jax", "keras"], n_rounds=2)
    assert list(jobs) == [
        *[("gemm", "jax"), ("lstm", "stackwise"), ("lstm", "jax"), ("memory-depth", "stackwise")],
        *[("gemm", "jax"), ("lstm", "jax"), ("lstm", "stackwise")],
    ]


@pytest.mark.parametrize(
    ("workload", "name", "reference", "other", "n_problems"),
    [
        ("gpt", "first_losses", [4.0, 3.0], [4.00001, 3.0], 0),
        ("gpt", "first_losses", [4.0, 3.0], [4.0, 3.01], 1),
        ("gpt", "last_loss", 3.0, float("nan"), 1),
        ("gpt-dropout", "first_losses", [4.0, 3.0], [4.0, 3.01], 0),
        ("gpt-dropout", "last_loss", 3.0, 4.0, 1),
        ("decoding", "tokens", [[50_000, 7]], [[50_001, 7]], 1),
    ],
)
def test_disagreements(workload, name, reference, other, n_problems):
    found = samples(workload, "stackwise", name, reference) + samples(
        workload, "torch", name, other
    )
    assert len(list(disagreements(found))) == n_problems


def test_a_disagreement_fails_the_command(tmp_path, capsys):
    file = tmp_path / "saved.json"
    ours = with_every_value("gpt", "stackwise", 0.04, last_loss=3.0)
    Results([run_of(ours, with_every_value("gpt", "jax", 0.06, last_loss=4.0))]).write(file)
    assert main(["--report", str(file), "--output", str(tmp_path)]) == 1
    assert "last_loss is 4.0 for jax, but 3.0 for stackwise" in capsys.readouterr().err
    assert (tmp_path / "report.md").read_text().startswith("**Failed.**")


@pytest.mark.parametrize(
    "model",
    [
        MLP(n_features=8, d_hidden=4, n_classes=3),
        GPT(1, d_model=8, n_heads=2, length=4, vocab_size=5),
    ],
)
def test_stackwise_and_jax_agree_from_the_same_weights(model):
    workload = Workload("training", model=model, batch_size=2)

    def losses(name):
        module = importlib.import_module(f"benchmarks.contenders.with_{name}")
        training = module.Training(workload, workload.batches())
        training.load(workload.weights())
        return [training.run(1) for _ in range(3)]

    np.testing.assert_allclose(losses("stackwise"), losses("jax"), rtol=1e-5)


def tiny_gpu_workload():
    model = GPT(1, d_model=16, n_heads=2, length=8, vocab_size=5)
    return dataclasses.replace(WORKLOADS["gpt2-small"], model=model, batch_size=2, device="cpu")


def test_the_gpu_workload_lowers_for_cuda_in_bfloat16(monkeypatch):
    from benchmarks.contenders import with_stackwise

    assert list(runner.schedule(workloads_on("gpu"), None, n_rounds=3)) == [
        ("gemm-gpu", "jax"),
        *[("gpt2-small", name) for name in ("stackwise", "nnx", "torch_compile")],
    ]
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(
        "stackwise.optimizers.Trainer.lower",
        lambda trainer, batch: lower(trace(trainer, batch), lowering_platforms=("cuda",)),
    )

    def trace(trainer, batch):
        step, inputs = trainer._step, trainer._inputs(batch, 0, np.float32(1))
        arguments = inputs, trainer.optimizer.opt_params, np.zeros(2, np.uint32)
        return step.run_in_place.trace(step.packed(trainer.slots), *arguments)

    text = with_stackwise.lower(tiny_gpu_workload()).as_text()
    assert "stackwise_" not in text
    assert all("bf16" in line for line in text.splitlines() if "dot_general" in line)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::(torch|flax)")
@pytest.mark.parametrize(("peer", "library"), [("nnx", "flax"), ("torch", "torch")])
def test_the_gpu_workload_runs_at_a_tiny_size(peer, library):
    pytest.importorskip(library)
    ours, theirs = (
        measures.training(import_contender(name), tiny_gpu_workload())
        for name in ("stackwise", peer)
    )
    samples = [Sample("gpt2-small", "stackwise", ours), Sample("gpt2-small", peer, theirs)]
    assert list(disagreements(samples)) == []
