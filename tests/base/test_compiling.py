import numpy as np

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
