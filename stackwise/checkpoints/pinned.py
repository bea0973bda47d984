"""The weights that a checkpoint may leave out, because a pinned commit on the Hub has them.

A loader calls `pin` on the arrays that it has read from such a commit. They cannot change, so a
model that still holds those very objects has the commit's values. Training copies them, and so a
run notes their digests before it starts; each save compares the digests again.
"""

import dataclasses
import hashlib
import json
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from stackwise.errors import CheckpointError
from stackwise.fastmath.backends.jax.sharding import to_host
from stackwise.fastmath.trees import tree_leaves
from stackwise.fastmath.types import Array, Tree

# By the `id` of each pinned array that is alive, its model's name and revision.
_sources: dict[int, tuple[str, str]] = {}


def pin(arrays: Iterable[Array], name: str, revision: str) -> None:
    """Notes that loading this commit of a model on the Hub gives exactly these arrays."""
    for array in arrays:
        if not isinstance(array, np.ndarray):  # NumPy's can be edited in place.
            _sources[id(array)] = name, revision
            weakref.finalize(array, _sources.pop, id(array), None)


@dataclasses.dataclass(frozen=True)
class Base:
    """Trees of weights that pretrained models have.

    Attributes:
        models: The `name` and the `revision` of each such model.
        digests: The `digest` of each tree, by its name in a checkpoint.
    """

    models: list[dict[str, str]] = dataclasses.field(default_factory=list)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def among(cls, trees: Mapping[str, Tree]) -> Self:
        """Returns those of the trees that hold only pinned arrays."""
        sources: set[tuple[str, str]] = set()
        digests = {}
        for name, tree in trees.items():
            ids = [id(array) for array in tree_leaves(tree)]
            if ids and all(each in _sources for each in ids):
                sources.update(_sources[each] for each in ids)
                digests[name] = digest(tree)
        return cls([{"name": x, "revision": y} for x, y in sorted(sources)], digests)

    def unchanged_in(self, trees: Mapping[str, Tree]) -> Self:
        """Returns the part that `trees` has no other values for."""
        digests = self.digests.items()
        same = {name: x for name, x in digests if name not in trees or digest(trees[name]) == x}
        return dataclasses.replace(self, digests=same)

    def taken_from(
        self, trees: Mapping[str, Tree], labels: Mapping[str, str], path: Path
    ) -> dict[str, Tree]:
        """Returns what the checkpoint at `path` left out, from a model's trees, or refuses them."""
        for name, expected in self.digests.items():
            if name not in trees:
                raise self._needed_by(path, f"this model has nothing for {name}")
            if digest(trees[name]) != expected:
                raise self._needed_by(path, f"{labels.get(name, name)} has other weights")
        return {name: trees[name] for name in self.digests}

    def _needed_by(self, path: Path, problem: str) -> CheckpointError:
        names = " and ".join(model["name"] for model in self.models)
        calls = (
            f"`from_pretrained({x['name']!r}, revision={x['revision']!r})`" for x in self.models
        )
        return CheckpointError(
            f"{path} leaves out the frozen weights of {names}, but {problem}. Build the model as "
            f"it was when saved, from {' and '.join(calls)} with the same `dtype` and `quantize`, "
            "and call no `init` on it."
        )


def digest(tree: Tree) -> str:
    """Returns the SHA-256 of a tree's arrays. If any is scattered, every process must call it."""
    hosted = [to_host(array) for array in tree_leaves(tree)]
    result = hashlib.sha256(json.dumps([[x.dtype.name, x.shape] for x in hosted]).encode())
    for array in hosted:
        result.update(np.ravel(array).view(np.uint8).data)
    return result.hexdigest()
