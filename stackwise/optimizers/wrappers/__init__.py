"""Optimizers that are built on others, or that update all the weights at once."""
