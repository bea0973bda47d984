import pickle

import numpy as np
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise import shapes

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)


def make_model():
    return tl.Serial(tl.Dense(4), tl.BatchNorm(axis=0), tl.Dropout(0.5))


def test_it_compiles_once_and_follows_the_weights_and_state():
    traces, model = [], make_model()
    fast = tl.Accelerate(tl.Serial(model, tl.Fn("Spy", lambda x: (traces.append(1), x)[1])))
    tl.Serial(fast).init(shapes.signature(X))
    traces.clear()
    assert fast(X).any()
    model.sublayers[0].weights = (np.zeros((3, 4), np.float32), np.zeros(4, np.float32))
    assert not fast(X).any()
    assert (len(traces), model.state[1][2]) == (1, 2)


def test_views_copies_and_checkpoints_are_those_of_the_layer(tmp_path):
    model, fast = make_model(), tl.Accelerate(make_model())
    model.init(shapes.signature(X))
    model.save_to_file(tmp_path / "model.safetensors")
    fast.init_from_file(tmp_path)
    assert_allclose(fast(X, rng=model.rng), model(X), atol=1e-5)
    twin = pickle.loads(pickle.dumps(fast))
    for view in (fast.with_mode("eval"), twin.with_mode("eval")):
        assert_allclose(view(X), model.with_mode("eval")(X), atol=1e-5)
