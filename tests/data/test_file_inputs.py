import jax.numpy as jnp
import pytest

from stackwise import data

EXAMPLES = [([0.0], 10), ([1.0], 20)] * 5


def test_outputs_are_decoded_by_the_target_field():
    outputs = jnp.array([[0, 0], [-jnp.inf, 0]], jnp.bfloat16)
    assert data.array_inputs(EXAMPLES).decode(outputs) == [
        {"prediction": "10", "probability": 0.5},
        {"prediction": "20", "probability": 1.0},
    ]
    assert data.array_inputs(EXAMPLES, regression=True).decode([[12.5]]) == [{"prediction": 12.5}]


def test_plain_text_has_nothing_to_decode():
    with pytest.raises(ValueError, match="no labels to predict"):
        data.text_inputs().decode([[0.0]])
