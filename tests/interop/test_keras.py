from pathlib import Path

import pytest
from helpers import run_python


@pytest.mark.slow
@pytest.mark.parametrize("keras_backend", ["jax", "tensorflow"])
def test_wrapped_layers_train_under_fit(keras_backend, tmp_path):
    pytest.importorskip("tensorflow")  # It brings Keras.
    settings = {"KERAS_BACKEND": keras_backend, "KERAS_HOME": str(tmp_path)}
    run_python(Path(__file__).with_name("keras_program.py"), tmp_path, **settings)
