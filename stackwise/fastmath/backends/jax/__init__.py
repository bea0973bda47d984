"""The `jax` backend. This file imports nothing, so that importing `lazy` does not load JAX."""
