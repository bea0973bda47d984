import functools
import types

import jax.numpy as jnp
import numpy as np
import pytest

from stackwise import layers as tl

X = np.ones(2, np.float32)


class Scale(tl.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.n_traces = 2.0, 0

    def forward(self, x):
        self.n_traces += 1
        return x * self.factor


def test_compiled_code_follows_a_changed_attribute_but_not_its_own_counting():
    layer = Scale()
    fast = tl.Accelerate(layer)
    assert [fast(X).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert layer.n_traces == 1
    layer.factor = 3.0
    assert fast(X).tolist() == [3, 3]


class Holder(tl.Layer):
    def __init__(self, held, read):
        super().__init__()
        self.held, self._read = held, read

    def forward(self, x):
        return x * self._read(self.held)


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        ([2], sum, lambda layer: layer.held.append(1)),
        ({2}, sum, lambda layer: layer.held.add(1)),
        ((2,), sum, lambda layer: setattr(layer, "held", (3,))),
        ({"a": [2]}, lambda x: x["a"][0], lambda layer: layer.held["a"].insert(0, 3)),
        (np.full(1, 2), np.array, lambda layer: layer.held.fill(3)),
        (jnp.full(1, 2), jnp.sum, lambda layer: setattr(layer, "held", layer.held + 1)),
        (None, lambda x: x or 2, lambda layer: setattr(layer, "held", 3)),
        (lambda: 2, lambda f: f(), lambda layer: setattr(layer, "held", lambda: 3)),
        (functools.partial(sum, [2]), lambda f: f(), lambda layer: layer.held.args[0].append(1)),
        (types.SimpleNamespace(a=2), lambda x: x.a, lambda layer: setattr(layer.held, "a", 3)),
        (Scale(), lambda layer: layer(1), lambda layer: setattr(layer.held, "factor", 3)),
    ],
)
def test_compiled_code_follows_attributes_of_every_kind(held, read, change):
    fast = tl.Accelerate(layer := Holder(held, read))
    assert fast(X).tolist() == [2, 2]
    change(layer)
    assert fast(X).tolist() == [3, 3]
