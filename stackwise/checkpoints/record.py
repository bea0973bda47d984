"""Stackwise's own format: named trees of arrays and a JSON header, in one safetensors file.

`docs/checkpoints.md` specifies it.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors looks up.)
import numpy as np
import safetensors
import safetensors.numpy

from stackwise import shapes
from stackwise.checkpoints.files import CheckpointError, replacing
from stackwise.fastmath.types import Tree

FORMAT_VERSION = 1


@dataclasses.dataclass
class Record:
    """What a checkpoint holds: trees of arrays by name, and whatever JSON can express."""

    trees: dict[str, Tree]
    header: dict[str, Any]


def write_record(path: Path, record: Record) -> None:
    """Writes `record` atomically."""
    arrays, metadata = encode(record)
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"Cannot write {path}, which is unchanged: {error}") from error


def read_record(path: Path) -> Record:
    """Reads a file that `write_record` wrote. Nothing in the file is run."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            return decode(path, file.metadata() or {}, file.get_tensor)
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is damaged or is not a checkpoint ({error}). Restore it from a copy, or "
            "delete it to start afresh."
        ) from error


def encode(record: Record) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the record's arrays by name, and the metadata that tells the rest."""
    arrays: dict[str, np.ndarray] = {}

    def store(array: Any, name: str) -> str:
        # safetensors copies raw memory, so it would scramble a transposed or sliced array.
        arrays[name] = np.asarray(array, order="C")
        if arrays[name].dtype.kind in "OSU":
            raise CheckpointError(
                f"Cannot save '{name}', a {type(array).__name__}. Weights and state may hold only "
                "arrays, numbers and None, in tuples, lists and dicts."
            )
        return name

    nesting = {name: to_json(tree, store, name) for name, tree in record.trees.items()}
    return arrays, {
        "stackwise_format": str(FORMAT_VERSION),
        "nesting": json.dumps(nesting),
        "header": json.dumps(record.header),
    }


def decode(path: Path, metadata: dict[str, str], array_named: Callable[[str], Any]) -> Record:
    """Undoes `encode`, for the file at `path`."""
    _check_version(path, metadata.get("stackwise_format"))
    nesting = json.loads(metadata["nesting"])
    trees = {name: from_json(node, array_named) for name, node in nesting.items()}
    return Record(trees, dict(json.loads(metadata["header"])))


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise CheckpointError(f"{path} is a safetensors file, but not one that Stackwise wrote.")
    if int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format {version}, and this Stackwise reads formats up to "
            f"{FORMAT_VERSION}. Upgrade Stackwise."
        )


def to_json(tree: Tree, encode_leaf: Callable[[Any, str], str], name: str = "") -> Any:
    """Describes how `tree` nests, with the string `encode_leaf(leaf, its name)` for each leaf."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {"dict": [[k, to_json(v, encode_leaf, f"{name}/{k}")] for k, v in tree.items()]}
    if isinstance(tree, (tuple, list)):
        items = [to_json(item, encode_leaf, f"{name}/{i}") for i, item in enumerate(tree)]
        return {"list": items} if isinstance(tree, list) else items
    return encode_leaf(tree, name)


def from_json(node: Any, decode_leaf: Callable[[str], Any]) -> Tree:
    """Undoes `to_json`."""
    if node is None:
        return None
    if isinstance(node, str):
        return decode_leaf(node)
    if isinstance(node, list):
        return tuple(from_json(item, decode_leaf) for item in node)
    if "list" in node:
        return [from_json(item, decode_leaf) for item in node["list"]]
    return {
        tuple(key) if isinstance(key, list) else key: from_json(item, decode_leaf)
        for key, item in node["dict"]
    }


def signature_to_json(signature: shapes.Signature) -> Any:
    """Returns what a header holds as `input_signature`."""
    return to_json(signature, lambda item, _: shapes.describe(item))


def signature_in(record: Record) -> shapes.Signature:
    """Returns the signature that the saved model was initialised with, or None."""

    def parse(text: str) -> shapes.ShapeDtype:
        dtype, bracket, sizes = text.partition("[")
        return shapes.ShapeDtype(json.loads(bracket + sizes), np.dtype(dtype))

    return from_json(record.header.get("input_signature"), parse)
