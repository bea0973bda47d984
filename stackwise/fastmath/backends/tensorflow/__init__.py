"""The `tensorflow-numpy` backend. Its arrays are `tf.Tensor`s, and it follows JAX's conventions."""
