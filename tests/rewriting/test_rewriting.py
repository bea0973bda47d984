"""Training a rewritten model gives what training it as it is gives."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from numpy.testing import assert_allclose

from stackwise import fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.errors import OptimizationWarning
from stackwise.rewriting import Rewritten, fused_loss, repeats
from stackwise.rewriting import rewritten as rewritten_module
from stackwise.supervised import EvalTask, Loop, TrainTask

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 7, 4), np.float32)
BATCH = (X, RNG.integers(5, size=(3, 7)), RNG.integers(-1, 2, (3, 7)).astype(np.float32) + 0.5)


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(repeats, "MIN_BLOCKS", 3)
    monkeypatch.setattr(fused_loss, "MIN_LOGITS", 1)


def block():
    return [tl.Residual(tl.Dense(4), tl.Dropout(0.3)), tl.BatchNorm((0, 1), momentum=0.5)]


def kinds_after_rewriting(model, loss=tl.WeightedCategoryCrossEntropy):
    joined = tl.Serial(model, loss())
    joined.init(shapes.signature(BATCH))
    return [type(layer) for layer in tl.find_layers(Rewritten(joined).layer).values()]


def trained(make_model, make_optimizer=optimizers.SGD, loss=tl.WeightedCategoryCrossEntropy):
    batch = BATCH[: loss().n_in]
    task = TrainTask([batch], loss(), make_optimizer(0.01))
    loop = Loop(make_model(), task, eval_tasks=EvalTask([batch], []), random_seed=0)
    loop.run(3)
    metrics = {**loop.metrics, **loop.run_evals()}
    return loop.model.weights, loop.model.state, task.optimizer.slots, metrics


def assert_trains_as_written(monkeypatch, *arguments):
    rewritten = trained(*arguments)
    monkeypatch.setattr(rewritten_module, "optimizations_are_on", lambda: False)  # Same masks.
    plain = trained(*arguments)
    assert jax.tree.structure(rewritten) == jax.tree.structure(plain)
    for a, b in zip(jax.tree.leaves(rewritten), jax.tree.leaves(plain), strict=True):
        assert np.shape(a) == np.shape(b)
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make_optimizer", [optimizers.Momentum, optimizers.Adafactor])
def test_scanned_blocks_have_the_same_masks_state_and_slots(monkeypatch, make_optimizer):
    def make_model():
        # No bias feeds a `BatchNorm`: its gradient would be noise, which Adafactor scales up.
        blocks = [
            [
                tl.Residual(tl.Dense(4), tl.Tanh(), tl.Dropout(0.3)),
                tl.BatchNorm((0, 1), center=False),
            ]
            for _ in range(4)
        ]
        return tl.Serial(tl.Dropout(0.2), tl.Serial(blocks), tl.Dropout(0.2), tl.Dense(5))

    assert kinds_after_rewriting(make_model()).count(repeats.Repeated) == 1
    assert_trains_as_written(monkeypatch, make_model, make_optimizer)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        ([], lambda: tl.WeightedCategoryCrossEntropy(0.1, cutoff=1.2)),
        ([], tl.CategoryCrossEntropy),
        ([], tl.CrossEntropyLossWithLogSoftmax),
        ([tl.LogSoftmax()], tl.CrossEntropyLoss),
    ],
)
def test_a_fused_loss_has_the_same_value_and_gradients(monkeypatch, last, loss):
    def make_model():
        return tl.Serial(tl.Dense(6), tl.Dense(5), last)

    assert fused_loss.FusedLoss in kinds_after_rewriting(make_model(), loss)
    assert_trains_as_written(monkeypatch, make_model, optimizers.SGD, loss)


def test_the_rows_that_fill_up_chunks_make_no_nan(monkeypatch):
    def make_model():
        traits = tl.Traits(is_positionwise=True)
        unit = tl.Fn("Unit", lambda x: x / (x**2).sum(-1, keepdims=True) ** 0.5, traits=traits)
        return tl.Serial(tl.Dense(4), tl.Dense(5, use_bias=False), unit)

    assert fused_loss.FusedLoss in kinds_after_rewriting(make_model())
    assert_trains_as_written(monkeypatch, make_model)


def test_other_losses_and_shared_or_foreign_blocks_are_left_alone():
    shared = tl.Dense(4)
    for model in [
        tl.Serial([shared] * 4, tl.Dense(5), tl.LogSoftmax(axis=1)),
        tl.Serial([tl.Residual(shared) for _ in range(4)], tl.Dense(5), tl.Relu()),
        tl.Serial([[tl.Dense(4), tl.Fn("Mine", lambda x: x)] for _ in range(4)]),
    ]:
        kinds = kinds_after_rewriting(model, tl.CrossEntropyLoss)
        assert {repeats.Repeated, fused_loss.FusedLoss}.isdisjoint(kinds)


def test_a_layer_that_reads_the_weights_of_a_scanned_block_still_trains_them(monkeypatch):
    def make_model():
        blocks = [tl.Dense(4) for _ in range(4)]
        return tl.Serial(blocks, tl.Fn("Tied", lambda x: x @ blocks[2].weights[0].T), tl.Dense(5))

    with pytest.warns(OptimizationWarning, match="weights of a scanned block were used outside"):
        assert_trains_as_written(monkeypatch, make_model)


def break_the_fused_loss(monkeypatch):
    def forward(self, xs):
        raise ZeroDivisionError("a fault in the rewriting")

    monkeypatch.setattr(fused_loss.FusedLoss, "forward", forward)


def test_a_failed_rewriting_warns_with_its_cause_and_trains_as_written(monkeypatch):
    break_the_fused_loss(monkeypatch)
    with pytest.warns(OptimizationWarning, match="ZeroDivisionError: a fault in the") as caught:
        assert_trains_as_written(monkeypatch, lambda: tl.Serial(tl.Dense(6), tl.Dense(5)))
    assert len(caught) == 1


def test_that_warning_as_an_error_leaves_the_model_as_it_was(monkeypatch):
    break_the_fused_loss(monkeypatch)
    task = TrainTask([BATCH], tl.WeightedCategoryCrossEntropy(), optimizers.SGD())
    loop = Loop(tl.Serial(tl.Dense(6), tl.Dense(5)), task)
    before = loop.model.weights
    with pytest.raises(OptimizationWarning):
        loop.run(1)
    assert loop.step == 0
    assert all(map(np.array_equal, jax.tree.leaves(before), jax.tree.leaves(loop.model.weights)))


class Scale(tl.Layer):
    traits = tl.Traits(is_pure=True, is_positionwise=True)

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def init_weights_and_state(self, input_signature):
        self.weights = jax.random.normal(self.rng, (input_signature.shape[-1], 4))

    def forward(self, x):
        return jax.numpy.tanh(x @ self.weights) * self.factor


def test_a_users_layers_that_declare_purity_are_scanned_if_they_are_equal(monkeypatch):
    def make_model(factors=(1.0,) * 4):
        pure = tl.Traits(is_pure=True)
        blocks = [[Scale(x), tl.Fn("Sin", jax.numpy.sin, traits=pure)] for x in factors]
        return tl.Serial(blocks, tl.Dense(5))

    assert repeats.Repeated in kinds_after_rewriting(make_model())
    assert repeats.Repeated not in kinds_after_rewriting(make_model([1.0, 2.0, 3.0, 4.0]))
    assert_trains_as_written(monkeypatch, make_model)


def test_a_users_head_and_loss_that_declare_their_traits_are_fused(monkeypatch):
    def hinge(scores, targets):
        return jax.numpy.maximum(0, 1 - (scores * tl.one_hot(targets, 4)).sum(-1))

    def loss():
        traits = tl.Traits(loss_per_position=hinge)
        return tl.Fn("Hinge", lambda x, y, w: (hinge(x, y) * w).sum() / w.sum(), traits=traits)

    def make_model():
        return tl.Serial(tl.Dense(6), Scale())

    assert fused_loss.FusedLoss in kinds_after_rewriting(make_model(), loss)
    assert_trains_as_written(monkeypatch, make_model, optimizers.SGD, loss)


class NormalisedSGD(optimizers.SGD):
    def update(self, step, grads, weights, slots, opt_params):
        return super().update(
            step, grads / optimizers.base.l2_norm(grads), weights, slots, opt_params
        )


class DeclaredNormalisedSGD(NormalisedSGD):
    traits = optimizers.OptimizerTraits(is_per_array=True)


@pytest.mark.parametrize(
    ("optimizer", "scans"), [(NormalisedSGD, False), (DeclaredNormalisedSGD, True)]
)
def test_a_users_optimizer_keeps_the_fused_loss_and_can_ask_for_scans(
    monkeypatch, optimizer, scans
):
    def make_model():
        return tl.Serial([tl.Residual(tl.Dense(4), tl.Tanh()) for _ in range(4)], tl.Dense(5))

    ran = set()
    for kind in (repeats.Repeated, fused_loss.FusedLoss):
        note = lambda self, x, forward=kind.forward: ran.add(type(self)) or forward(self, x)  # noqa: E731
        monkeypatch.setattr(kind, "forward", note)
    task = TrainTask([BATCH], tl.WeightedCategoryCrossEntropy(), optimizer())
    Loop(make_model(), task).run(1)
    assert (fused_loss.FusedLoss in ran, repeats.Repeated in ran) == (True, scans)
    assert_trains_as_written(monkeypatch, make_model, optimizer)


def test_an_optimizer_that_looks_at_the_whole_tree_gets_the_models_own_nesting():
    class Looking(optimizers.SGD):
        def tree_update(self, step, grads, weights, *rest):
            seen.append(jax.tree.structure(weights))
            return super().tree_update(step, grads, weights, *rest)

    seen, loss = [], tl.WeightedCategoryCrossEntropy()
    loop = Loop(tl.Serial(tl.Dense(6), tl.Dense(5)), TrainTask([BATCH], loss, Looking()))
    loop.run(1)
    assert set(seen) == {jax.tree.structure((loop.model.weights, loss.weights))}


def test_an_error_in_a_scanned_block_has_its_own_path():
    model = tl.Serial([block() for _ in range(4)], tl.Dense(5))
    loop = Loop(
        model,
        TrainTask(
            [BATCH, (X[..., :3], *BATCH[1:])], tl.CrossEntropyLossWithLogSoftmax(), optimizers.SGD()
        ),
    )
    with pytest.raises(tl.LayerError, match=r"Serial/0\.Residual/0\.Branch/1\.Parallel/.*Dense_4"):
        loop.run(1)
    assert model(X).shape == (3, 7, 5)


def lowered(model, batch):
    joined = tl.Serial(model, tl.CategoryCrossEntropy())
    joined.init(shapes.signature(batch))
    return optimizers.Trainer(joined, optimizers.Adam()).lower(batch)


def test_the_program_does_not_grow_with_the_depth():
    def size(depth):
        model = tl.Serial([block() for _ in range(depth)], tl.Dense(5))
        return len(lowered(model, BATCH[:2]).as_text().splitlines())

    assert size(40) == size(4)


@pytest.mark.full_compilation
def test_fusing_the_loss_saves_most_of_the_memory_of_the_logits():
    def temporary_bytes():
        batch = (np.ones((2048, 4), np.float32), np.ones(2048, np.int32))
        step = lowered(tl.Serial(tl.Relu(), tl.Dense(1024)), batch).compile()
        return step.memory_analysis().temp_size_in_bytes

    fused = temporary_bytes()
    fastmath.set_optimizations(False)
    assert fused < temporary_bytes() / 4


@pytest.mark.parametrize("chunk_size", [1, 5, 100])
def test_any_loss_chunk_size_trains_alike(chunk_size, monkeypatch):
    def weights(optimizer, **options):
        task = TrainTask([BATCH], tl.WeightedCategoryCrossEntropy(), optimizer)
        loop = Loop(tl.Serial(tl.Dense(4), tl.Dense(5)), task, random_seed=0, **options)
        loop.run(2)
        return loop.model.weights

    monkeypatch.setattr(fused_loss, "MIN_LOGITS", 10**9)
    options = {"use_memory_efficient_trainer": True, "loss_chunk_size": chunk_size}
    chunked = weights(optimizers.SGD, **options)
    assert_trees_close(chunked, weights(optimizers.SGD()), rtol=1e-5, atol=1e-6)


@pytest.mark.full_compilation
def test_loss_chunk_size_bounds_the_memory_of_a_reformers_logits():
    ids, n_ids = np.ones((8, 64), np.int32), 4096
    model = models.ReformerLM(n_ids, 4, 4, 2, 2, n_layers=0, n_heads=2, max_len=64)
    joined = tl.Serial(model, tl.CategoryCrossEntropy())
    weights, state = joined.init(shapes.signature((ids, ids)))
    rewritten = Rewritten(joined, loss_chunk_size=8)
    gradients = jax.grad(lambda w: rewritten.pure_fn((ids, ids), w, state, joined.rng)[0])
    memory = jax.jit(gradients).lower(weights).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * ids.size * n_ids / 10


def test_a_loss_that_cannot_be_chunked_gets_a_warning():
    task = TrainTask([(X, X, np.ones_like(X))], tl.L2Loss(), optimizers.SGD())
    with pytest.warns(OptimizationWarning, match="loss_chunk_size has no effect"):
        Loop(tl.Serial(tl.Relu(), tl.Dense(4)), task, loss_chunk_size=2)


def test_remat_changes_nothing_but_what_is_stored():
    def make_model(wrap):
        return tl.Serial(wrap(block()), tl.Dropout(0.1), wrap(block()), tl.Dense(5))

    plain, recomputing = (trained(lambda w=wrap: make_model(w)) for wrap in (tl.Serial, tl.Remat))
    assert jax.tree.structure(plain) == jax.tree.structure(recomputing)
    assert_trees_close(plain, recomputing, rtol=1e-4, atol=1e-5)

    def n_stored(wrap):
        layer = wrap([tl.Dense(64), tl.Tanh(), tl.Dense(4)])
        weights, state = layer.init(shapes.signature(X))
        _, pull_back = jax.vjp(lambda w: layer.pure_fn(X, w, state, layer.rng)[0], weights)
        return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

    assert n_stored(tl.Remat) < 21 * 64 < n_stored(tl.Serial)


@pytest.mark.full_compilation
def test_equal_remat_blocks_need_little_temporary_memory(monkeypatch):
    def temporary_bytes(wrap):
        blocks = [wrap([tl.Dense(256), tl.Tanh(), tl.Dense(4)]) for _ in range(8)]
        batch = (np.ones((512, 4), np.float32), np.ones(512, np.int32))
        return lowered(tl.Serial(blocks), batch).compile().memory_analysis().temp_size_in_bytes

    monkeypatch.setattr(repeats, "MIN_BLOCKS", 16)
    assert temporary_bytes(tl.Remat) < temporary_bytes(tl.Serial) / 2
