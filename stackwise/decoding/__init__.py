"""Draws sequences from autoregressive models. `supervised.decoding` has the public functions."""
