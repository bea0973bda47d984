"""Replays the behaviour recorded from Trax 1.4.1."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from stackwise import fastmath, shapes

RECORDINGS = Path(__file__).parent / "fixtures" / "trax"
replay = runpy.run_path(str(RECORDINGS / "replay.py"))
CASES = [
    case
    for file in sorted(RECORDINGS.glob("*cases/*.json"))
    for case in json.loads(file.read_text(encoding="utf-8"))
]


def test_no_case_is_left_out():
    assert len(CASES) == 391 + 91


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    getattr(replay["Replay"]("stackwise", case, RECORDINGS / "cases"), case["kind"])()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["id"])
        for case in CASES
        if case["kind"] == "layer" and "outputs" in case
    ],
)
def test_forward_pass_on_the_numpy_backend(case):
    player = replay["Replay"]("stackwise", case, RECORDINGS / "cases")
    case = player.case
    with fastmath.use_backend("numpy"):
        layer = player.evaluate(case["expr"])
        layer.init(shapes.signature(case["inputs"]))
        player.check(layer.weights, case["weights"], "weights", values=False)
        layer.weights, layer.state = case["weights"], case.get("set_state", layer.state)
        for call in (case, *case.get("more_calls", ())):
            outputs = layer(call["inputs"])
            player.check(outputs, call["outputs"], "outputs")
            player.check(layer.state, call["new_state"], "state")
    assert all(isinstance(y, (np.ndarray, np.generic)) for y in fastmath.tree_leaves(outputs))
