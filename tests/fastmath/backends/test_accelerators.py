"""The settings that docs/backends.md gives for GPUs and TPUs, as far as a CPU can show them."""

import re
from pathlib import Path

import jax
import pytest
from helpers import BATCH, make_loop, run_python

from stackwise.fastmath.backends import active


@pytest.mark.parametrize("setting", ["default", "highest"])
def test_the_precision_of_jax_reaches_every_product_of_a_step(setting, monkeypatch):
    monkeypatch.setattr(active(), "default_device", lambda: "gpu")
    with jax.default_matmul_precision(setting):
        program = make_loop().trainers[0].lower(BATCH).as_text()
    products = re.findall(r"dot_general.*", program)
    assert {"HIGHEST" in product for product in products} == {setting == "highest"}


@pytest.mark.slow
def test_xla_knows_the_flags_for_the_same_bits():
    page = (Path(__file__).parents[3] / "docs" / "backends.md").read_text(encoding="utf-8")
    [flags] = re.findall(r'XLA_FLAGS="(.+?)"', page)  # An unknown one would end the process.
    code = "import jax; print(jax.numpy.ones(2).sum())"
    assert run_python("-c", code, XLA_FLAGS=flags).stdout == "2.0\n"
