"""Stackwise's own format: named trees of arrays and a JSON header, in one safetensors file.

`docs/checkpoints.md` specifies it.
"""

import dataclasses
import glob
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # It also teaches NumPy the name "bfloat16", which safetensors looks up.
import numpy as np
import safetensors
import safetensors.numpy

from stackwise import fastmath, shapes
from stackwise.checkpoints.files import UNFINISHED_SHARDS, damaged, naming_damage, replacing
from stackwise.checkpoints.pinned import Base
from stackwise.errors import CheckpointError
from stackwise.fastmath.types import Array, Tree
from stackwise.storage import is_url

FORMAT_VERSION = 2  # A file that leaves nothing out is in format 1, which more releases read.
# safetensors writes these from NumPy's arrays, but does not read them as such.
_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@dataclasses.dataclass
class Record:
    """What a checkpoint holds: trees of arrays by name, and a header of JSON data.

    `labels` says what error messages call some of the trees. It is not saved. `base` has the
    trees that `write_record` leaves out while they are unchanged, and so those that a file lacks.
    """

    trees: dict[str, Tree]
    header: dict[str, Any]
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    base: Base = dataclasses.field(default_factory=Base)

    @property
    def input_signature(self) -> shapes.Signature:
        """The signature that the saved model was initialised with, or None."""
        return from_json(self.header.get("input_signature"), _parsed_shape)

    @property
    def step(self) -> int | None:
        """The step of a training run's checkpoint; None for a model alone."""
        return self.header.get("step")

    def named_like(self, template: "Record") -> "Record":
        """Returns this record, which has its names already; compare `FlatCheckpoint.named_like`."""
        return self

    def completed_from(self, model: "Record", path: Path) -> "Record":
        """Adds the trees that the file at `path` left out, which a model's record must have."""
        self.trees |= self.base.taken_from(model.trees, model.labels, path)
        return self


def slots_name(
    task: int, owner: Literal["model", "loss"], weights_name: str, position: tuple[Any, ...]
) -> str:
    """Returns the name of the slots for the array at `position` in a tree of weights."""
    indices = weights_name.removeprefix("weights/")
    return ":".join(map(str, [f"task{task}/slots/{owner}/{indices}", *position]))


def write_record(path: Path, record: Record) -> None:
    """Writes `record` atomically. If it `is_scattered`, every process must call this."""
    base = record.base.unchanged_in(record.trees)
    own_trees = {name: tree for name, tree in record.trees.items() if name not in base.digests}
    arrays, metadata = encode(Record(own_trees, record.header))
    if base.digests:
        metadata |= {"stackwise_format": "2", "base": json.dumps(dataclasses.asdict(base))}
    index = None
    scattered = {name: array for name, array in arrays.items() if _spans_processes(array)}
    if scattered:
        from stackwise.checkpoints.shards import gathered_in_the_first_process, write_shards

        arrays = {name: array for name, array in arrays.items() if name not in scattered}
        if is_url(path):  # Orbax does not write through fsspec.
            arrays |= gathered_in_the_first_process(scattered)
        else:
            index = write_shards(path, scattered)
            metadata["shards"] = json.dumps(index)
    if is_scattered(record) and fastmath.process_index() != 0:
        return
    metadata["checksum"] = checksum(metadata, arrays)
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"Cannot write {path}, which is unchanged: {error}") from error
    if not is_url(path):
        _remove_shards(path, but=index["folder"] if index else None)


def _remove_shards(path: Path, but: str | None) -> None:
    """Removes the shards of the checkpoints that `path` has replaced, and of killed saves."""
    for suffix in (".shards", UNFINISHED_SHARDS):
        for folder in path.parent.glob(f"{glob.escape(path.name)}.*{suffix}"):
            if folder.name != but:
                shutil.rmtree(folder, ignore_errors=True)


def read_record(path: Path, like: Record | None = None, *, copy: Path | None = None) -> Record:
    """Reads a file that `write_record` wrote. Nothing in the file is run.

    An array that was sharded across processes is sharded like the array of the same name in `like`,
    if there is one. `copy` is the `local_copy` of a file in a bucket.
    """
    # A file that is mapped would count as memory in use, besides the arrays.
    with naming_damage(path), safetensors.safe_open(copy or path, "np", backend="pread") as file:
        metadata, names = file.metadata() or {}, file.keys()
        _check_version(path, metadata.get("stackwise_format"))
        small = [name for name in names if file.get_slice(name).get_dtype() in _FLOAT8]
        arrays = _float8_arrays(copy or path) if small else {}
        arrays |= {name: file.get_tensor(name) for name in names if name not in arrays}
        if metadata.get("checksum") != checksum(metadata, arrays):
            raise damaged(path, "its checksum is wrong")
        return decode(path, metadata, arrays, like)


def _float8_arrays(path: Path) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(x["data"], getattr(ml_dtypes, _FLOAT8[x["dtype"]])).reshape(x["shape"])
        for name, x in safetensors.deserialize(path.read_bytes())
        if x["dtype"] in _FLOAT8
    }


def is_scattered(record: Record) -> bool:
    """Tells whether some array is sharded across processes, so that this one lacks parts of it."""
    return any(map(_spans_processes, fastmath.tree_leaves(record.trees)))


def _spans_processes(x: Array) -> bool:
    return not getattr(x, "is_fully_addressable", True) and not x.is_fully_replicated


def encode(record: Record) -> tuple[dict[str, Array], dict[str, str]]:
    """Returns the record's arrays by name, and metadata with their nesting and the header."""
    arrays, nesting = _by_name(record)
    for name, array in arrays.items():
        # safetensors copies raw memory, so it would scramble a transposed or sliced array.
        arrays[name] = array if _spans_processes(array) else np.asarray(array, order="C")
        if arrays[name].dtype.kind in "OSU":
            raise CheckpointError(
                f"Cannot save '{name}', a {type(array).__name__}. Weights and state may hold only "
                "arrays, numbers and None, in tuples, lists and dicts."
            )
    return arrays, {
        "stackwise_format": "1",
        "nesting": json.dumps(nesting),
        "header": json.dumps(record.header),
    }


def _by_name(record: Record) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns the record's arrays by name, and each tree as JSON with names in place of arrays."""
    arrays: dict[str, Array] = {}

    def store(array: Array, name: str) -> str:
        while name in arrays:  # Keys such as 1 and "1" are spelt alike.
            name += "'"
        arrays[name] = array
        return name

    return arrays, {name: to_json(tree, store, name) for name, tree in record.trees.items()}


def decode(
    path: Path, metadata: dict[str, str], arrays: dict[str, Array], like: Record | None = None
) -> Record:
    """Undoes `encode`, for the file at `path`."""
    _check_version(path, metadata.get("stackwise_format"))
    if "shards" in metadata:
        from stackwise.checkpoints.shards import read_shards

        like_arrays = _by_name(like)[0] if like else {}
        arrays |= read_shards(path, json.loads(metadata["shards"]), like_arrays)
    nesting = json.loads(metadata["nesting"])
    trees = {name: from_json(node, arrays.__getitem__) for name, node in nesting.items()}
    base = Base(**json.loads(metadata.get("base", "{}")))
    return Record(trees, dict(json.loads(metadata["header"])), base=base)


def checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    """Returns the SHA-256 of all that a file holds, apart from the checksum itself."""
    entries = sorted(entry for entry in metadata.items() if entry[0] != "checksum")
    array_specs = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([entries, array_specs]).encode())
    for name in sorted(arrays):
        digest.update(np.ravel(arrays[name]).view(np.uint8).data)
    return digest.hexdigest()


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
    return {_as_key(key): from_json(item, decode_leaf) for key, item in node["dict"]}


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def signature_to_json(signature: shapes.Signature) -> Any:
    """Returns what a header holds as `input_signature`."""
    return to_json(signature, lambda item, _: shapes.describe(item))


def _parsed_shape(text: str) -> shapes.ShapeDtype:
    """Parses a text such as 'float32[2,3]', which `shapes.describe` writes."""
    dtype, bracket, sizes = text.partition("[")
    shape = json.loads(bracket + sizes.replace("None", "null"))
    try:
        return shapes.ShapeDtype(shape, np.dtype(dtype))
    except TypeError:  # NumPy has no dtype of that name, as for strings and typed random keys.
        return shapes.ShapeDtype(shape, dtype)
