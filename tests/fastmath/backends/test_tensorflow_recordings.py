"""Replays the layers and optimizers recorded from Trax on TensorFlow."""

import json
import runpy
from pathlib import Path

import numpy
import pytest

from stackwise import fastmath, shapes
from stackwise.fastmath import numpy as np

tf = pytest.importorskip("tensorflow")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_tensorflow")]

RECORDINGS = Path(__file__).parents[2] / "fixtures" / "trax"
Replay = runpy.run_path(str(RECORDINGS / "replay.py"))["Replay"]
CASES = [
    case
    for file in sorted((RECORDINGS / "cases").glob("*.json"))
    for case in json.loads(file.read_text(encoding="utf-8"))
]


def cases_of(*kinds):
    return [pytest.param(case, id=case["id"]) for case in CASES if case["kind"] in kinds]


def tensors(tree):
    return fastmath.nested_map(np.asarray, tree)


@pytest.mark.parametrize("case", cases_of("layer"))
def test_layer(case):
    player = Replay("stackwise", case, RECORDINGS / "cases")
    case = player.case
    layer = player.evaluate(case["expr"])
    layer.init(shapes.signature(case["inputs"]))
    player.check(layer.weights, case["weights"], "weights", values=False)
    if "init_weights" in case:
        player.check(layer.weights, case["init_weights"], "init_weights")
    player.check(layer.state, case["state"], "state")
    weights, state = tensors((case["weights"], case.get("set_state", layer.state)))
    layer.weights, layer.state = weights, state
    if "then" in case:
        result = player.evaluate(case["then"], model=layer, args=case["args"])
        player.check(result, case["result"], "result")
        return
    for call in (case, *case.get("more_calls", ())):
        outputs = layer(tensors(call["inputs"]))
        assert all(isinstance(y, tf.Tensor) for y in fastmath.tree_leaves(outputs))
        player.check(outputs, call["outputs"], "outputs")
        player.check(layer.state, call["new_state"], "new_state")

    def objective(weights):
        outputs, _ = layer.pure_fn(tensors(case["inputs"]), weights, state, layer.rng)
        floats = [y for y in fastmath.tree_leaves(outputs) if y.dtype.is_floating]
        return sum(np.sum(y.ravel() * numpy.cos(1.0 + numpy.arange(y.size))) for y in floats)

    if "grads" in case:
        player.check(fastmath.jit(fastmath.grad(objective))(weights), case["grads"], "grads")


@pytest.mark.parametrize("case", cases_of("optimizer", "checkpoint"))
def test_optimizer_or_checkpoint(case):
    getattr(Replay("stackwise", case, RECORDINGS / "cases"), case["kind"])()
