import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from helpers import run_python

import stackwise

MODULES = [module.name for module in pkgutil.walk_packages(stackwise.__path__, "stackwise.")]
# TensorFlow prints as it loads, and may be absent.
MODULES = [name for name in MODULES if ".backends.tensorflow." not in name]
MODULES.remove("stackwise.interop.as_keras")  # Keras loads it too.


def test_importing_layers_is_silent_and_touches_no_backend():
    result = run_python(
        "-c",
        "import sys; from stackwise import layers as tl; tl.Serial(tl.Dense(2), tl.Relu())\n"
        "assert not {'jax', 'tensorflow', 'rich', 'tensorboardX'} & set(sys.modules)",
    )
    assert (result.stdout, result.stderr) == ("", "")


def test_every_module_imports_without_a_warning():
    result = run_python("-W", "error", "-c", "\n".join(f"import {name}" for name in MODULES))
    assert (result.stdout, result.stderr) == ("", "")


def test_the_root_is_lazy():
    code = "import sys, stackwise; print('numpy' in sys.modules, stackwise.layers.Dense(2))"
    assert run_python("-c", code).stdout == "False Dense_2\n"


@pytest.mark.parametrize(
    "name", ["", *(n for n in stackwise.__all__ if f"stackwise.{n}" in MODULES)]
)
def test_public_names_exist_and_are_documented(name):
    module = importlib.import_module(f"stackwise.{name}".rstrip("."))
    values = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, value in values.items() if callable(value) and not value.__doc__] == []


def test_nothing_imports_a_private_module_of_jax():
    sources = Path(stackwise.__file__).parent.rglob("*.py")
    pattern = re.compile(r"^\s*(from|import) jax(lib)?\S*\._", re.MULTILINE)
    assert [path for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []


def test_layers_are_reachable_by_the_module_paths_of_trax():
    tl = stackwise.layers
    assert tl.combinators.Serial is tl.Serial
    assert type(tl.Relu()) is tl.Serial
    assert tl.core.Dense is tl.Dense
    assert tl.base.PureLayer is tl.PureLayer
    assert stackwise.optimizers.adam.Adam is stackwise.optimizers.Adam
