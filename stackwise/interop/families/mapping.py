"""Mappings from the layers of a model to the tensors in its files, and their check.

An *array* belongs to a layer, and a *tensor* is a named item in a safetensors file. They are
matched by the layer's path and never by order, so two arrays of one shape cannot swap unnoticed.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stackwise.base.paths import matches
from stackwise.fastmath.trees import leaves_with_positions
from stackwise.fastmath.types import Tree
from stackwise.interop.template import Address


class Transform(NamedTuple):
    """A change of layout between a tensor and an array, as two functions that undo each other."""

    to_array: Callable[[np.ndarray], np.ndarray]
    to_tensor: Callable[[np.ndarray], np.ndarray]


UNCHANGED = Transform(np.asarray, np.asarray)
TRANSPOSED = Transform(np.transpose, np.transpose)


@dataclasses.dataclass(frozen=True)
class Part:
    """One of the equal slices of a tensor that joins several arrays along an axis."""

    index: int
    of: int
    axis: int = -1


WHOLE = Part(0, of=1)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where the files keep one array. Loading takes the `part`, and then applies `transform`."""

    name: str
    transform: Transform = UNCHANGED
    part: Part = WHOLE


class Entry(NamedTuple):
    """The tensors of one layer.

    Attributes:
        path: A pattern for the layer's whole path, as `find_layers` takes. Of the layers that have
            arrays, it must match exactly one. A shared layer has the path of its first use.
        weights: A `Tensor` for each of the layer's weights, nested like `layer.weights`.
        state: The same for state that training learns, such as `BatchNorm`'s statistics.
    """

    path: str
    weights: Tree = ()
    state: Tree = ()


def weight_and_bias(module: str, part: Part = WHOLE) -> tuple[Tensor, Tensor]:
    """Returns the tensors of a PyTorch module whose `weight` and `bias` have the layer's layout."""
    return Tensor(f"{module}.weight", part=part), Tensor(f"{module}.bias", part=part)


def linear(module: str, has_bias: bool) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the tensors of a `torch.nn.Linear`, whose matrix is the transpose of a `Dense`'s."""
    matrix = Tensor(f"{module}.weight", TRANSPOSED)
    return (matrix, Tensor(f"{module}.bias")) if has_bias else matrix


def tensors_by_address(
    mapping: Iterable[Entry], addresses: Collection[Address]
) -> dict[Address, Tensor]:
    """Returns the tensor of each of a model's arrays, in the order of `addresses`.

    Raises:
        ValueError: Unless every array has exactly one tensor, every entry names arrays of the
            model, and the arrays make up each tensor exactly once.
    """
    paths = list(dict.fromkeys(address.path for address in addresses))
    tensors: dict[Address, Tensor] = {}
    for entry in mapping:
        path = _only_match(entry.path, paths)
        for address, tensor in _tensors_in(entry, path):
            if address not in addresses:
                existing = ", ".join(x.within_layer for x in addresses if x.path == path)
                raise ValueError(
                    f"The mapping gives {tensor.name} to {address}, but that layer has only "
                    f"{existing}."
                )
            if address in tensors:
                raise ValueError(
                    f"The mapping has two tensors for {address}: {tensors[address].name} and "
                    f"{tensor.name}."
                )
            tensors[address] = tensor
    for address in addresses:
        if address not in tensors:
            raise ValueError(f"The mapping has no tensor for {address}.")
    _require_each_part_once(tensors)
    return {address: tensors[address] for address in addresses}


def _only_match(pattern: str, paths: list[str]) -> str:
    start = pattern.partition("*")[0]  # Rules out most paths far more cheaply than `matches` does.
    found = [path for path in paths if path.startswith(start) and matches(pattern, path)]
    if not found:
        raise ValueError(
            f"The mapping's path {pattern!r} matches no layer that has arrays. "
            "`layers.find_layers(model)` lists the paths."
        )
    if len(found) > 1:
        raise ValueError(
            f"The mapping's path {pattern!r} must match one layer, but matches both {found[0]} "
            f"and {found[1]}."
        )
    return found[0]


def _tensors_in(entry: Entry, path: str) -> Iterator[tuple[Address, Tensor]]:
    for position, tensor in leaves_with_positions(entry.weights):
        yield Address(path, "weights", position), tensor
    for position, tensor in leaves_with_positions(entry.state):
        yield Address(path, "state", position), tensor


def _require_each_part_once(tensors: dict[Address, Tensor]) -> None:
    """Refuses a tensor whose arrays overlap or leave a gap, since it could not be saved."""
    users: dict[str, list[Address]] = collections.defaultdict(list)
    for address, tensor in tensors.items():
        users[tensor.name].append(address)
    for name, addresses in users.items():
        parts = [tensors[address].part for address in addresses]
        if set(parts) != {Part(i, len(parts), parts[0].axis) for i in range(len(parts))}:
            uses = "; ".join(f"{tensors[address].part} for {address}" for address in addresses)
            raise ValueError(f"The mapping must use all of {name} exactly once, but has {uses}.")
