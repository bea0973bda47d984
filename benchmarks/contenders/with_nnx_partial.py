"""Flax NNX, with `jit_partial`, which takes the model as a tree."""

from collections.abc import Callable

from flax import nnx

from benchmarks.contenders import with_nnx


class Training(with_nnx.Training):
    def compile(self, *arguments: object) -> Callable[..., object]:
        return nnx.jit_partial(with_nnx.step, *arguments, donate_argnums=(0, 1), graph=False)
