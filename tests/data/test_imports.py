import sys

import pytest
from data.helpers import written
from helpers import run_python

from stackwise import data


def test_importing_loads_no_heavy_library():
    heavy = {"jax", "tensorflow", "tensorflow_datasets", "sentencepiece"}
    code = f"import sys, stackwise.data; print({heavy} & set(sys.modules))"
    assert run_python("-c", code).stdout == "set()\n"


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[hf\]"'):
        data.vocab_size("sentencepiece", vocab_file=written(tmp_path, "a.model", ""))
    with pytest.raises(ImportError, match=r'pip install "\.\[tfds\]"'):
        data.TFDS("any")
