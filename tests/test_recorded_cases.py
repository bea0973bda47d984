"""Replays the behaviour recorded from Trax 1.4.1."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from stackwise import fastmath, layers, models, shapes

RECORDINGS = Path(__file__).parent / "data" / "trax"
replay = runpy.run_path(str(RECORDINGS / "replay.py"))
CASES = [
    case
    for file in sorted((RECORDINGS / "cases").glob("*.json"))
    for case in json.loads(file.read_text(encoding="utf-8"))
]

# The layers and models of Trax that Stackwise lacks. Cases that need one are skipped.
MISSING = set(
    """
    AxialPositionalEncoding ConfigurableTransformerLM EncDecAttention
    EveryOtherLayerDropTransformerLM LSHSelfAttention LayerDropTransformerLM ReZeroTransformerLM
    Reformer ReformerLM Rotate SelfAttention SinCosPositionalEncoding SkippingTransformerLM
    """.split()  # noqa: SIM905
)


def names_in(case):
    return set(re.findall(r"\b(?:tl|models)\.(\w+)", case["expr"]))


def as_param(case):
    missing = ", ".join(sorted(names_in(case) & MISSING))
    marks = [pytest.mark.skip(reason=f"needs {missing}")] if missing else []
    return pytest.param(case, id=case["id"], marks=marks)


def test_only_what_is_really_missing_is_skipped():
    assert len(CASES) == 391
    assert not MISSING & {*dir(layers), *dir(models)}


@pytest.mark.parametrize("case", [as_param(case) for case in CASES])
def test_case(case):
    getattr(replay["Replay"]("stackwise", case, RECORDINGS / "cases"), case["kind"])()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["id"])
        for case in CASES
        if case["kind"] == "layer" and "outputs" in case and not names_in(case) & MISSING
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
