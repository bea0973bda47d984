"""The `jax` backend. This file imports nothing, so that `lazy` can put off importing JAX."""
