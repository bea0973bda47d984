"""Trains wrapped layers under Keras. A process has one backend of Keras, so each runs this file."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import stackwise
from stackwise import layers as tl
from stackwise import models, shapes

rng = np.random.default_rng(0)
as_numpy = keras.ops.convert_to_numpy


def one_step_of_sgd_changes_the_variables_and_not_the_layer():
    dense, x = tl.Dense(1), np.ones((1, 2), np.float32)
    dense.init(shapes.signature(x))
    dense.weights = np.array([[1], [2]], np.float32), np.array([0.5], np.float32)
    model = keras.Sequential([stackwise.AsKeras(dense)])
    assert_allclose(as_numpy(model(x)), [[3.5]])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, np.zeros((1, 1)), verbose=0)
    kernel, bias = map(as_numpy, model.trainable_variables)
    assert_allclose([*kernel[:, 0], *bias], [0.3, 1.3, -0.2], rtol=1e-5)
    assert_allclose(dense(x), [[3.5]])


def a_fresh_model_trains_its_weights_and_statistics():
    x = rng.normal(5, 1, (100, 4)).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int32)
    frozen = tl.freeze(tl.Dense(8))
    layer = tl.Serial(frozen, tl.BatchNorm(axis=0, momentum=0.8), tl.Dropout(0.1), tl.Dense(2))
    inputs = keras.Input((4,))
    model = keras.Model(inputs, stackwise.AsKeras(layer)(inputs))
    assert model.output_shape == (None, 2)
    assert len(model.trainable_variables) == 4
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.05), loss, metrics=["accuracy"])
    model.fit(x, y, batch_size=32, epochs=15, verbose=0)  # The last batch is short.
    assert model.evaluate(x, y, verbose=0)[1] > 0.9
    assert_allclose(model.predict(x, verbose=0), model.predict(x, verbose=0))
    assert not np.allclose(as_numpy(model(x)), as_numpy(model(x)))

    path, before = Path(sys.argv[1]) / "model.weights.h5", model.predict(x, verbose=0)
    model.save_weights(path)
    model.fit(x, 1 - y, verbose=0)
    model.load_weights(path)
    assert_allclose(model.predict(x, verbose=0), before)


def a_transformer_takes_two_inputs_of_ids():
    ids = rng.integers(1, 9, (8, 4)), rng.integers(1, 9, (8, 3))
    layer = tl.Serial(models.Transformer(9, None, 8, 8, 1, 1, 2, 8), tl.Select([0], n_in=2))
    inputs = [keras.Input((length,), dtype="int32") for length in (4, 3)]
    model = keras.Model(inputs, stackwise.AsKeras(layer, batch_size=4)(inputs))
    expected = layer.with_mode("eval")(ids)
    assert_allclose(model.predict(list(ids), batch_size=4, verbose=0), expected, atol=1e-5)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(list(ids), ids[1], batch_size=4, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]


def an_export_takes_any_batch_and_has_no_dropout():
    inputs, x = keras.Input((3,)), np.ones((5, 3), np.float32)
    model = keras.Model(inputs, stackwise.AsKeras(tl.Serial(tl.Dense(2), tl.Dropout(0.5)))(inputs))
    folder = Path(sys.argv[1])
    model.export(folder / "served", verbose=False)
    assert b"PyFunc" not in (folder / "served" / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(folder / "served")
    assert_allclose(served.serve(x), model.predict(x, verbose=0), atol=1e-6)
    with pytest.raises(NotImplementedError, match="save_weights"):
        model.save(folder / "model.keras")


keras.utils.set_random_seed(0)
an_export_takes_any_batch_and_has_no_dropout()
one_step_of_sgd_changes_the_variables_and_not_the_layer()
a_fresh_model_trains_its_weights_and_statistics()
a_transformer_takes_two_inputs_of_ids()
