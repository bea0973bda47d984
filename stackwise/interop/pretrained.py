"""Loads and saves Hugging Face's model folders, with neither PyTorch nor transformers.

A `Family` builds the model that a config describes, and maps its layers to tensor names. The
functions here check that mapping against the model, and move the arrays in either direction.
"""

import json
import os
import warnings
from typing import Any, get_args

import numpy as np

from stackwise import fastmath
from stackwise import layers as tl
from stackwise.base.traits import declare
from stackwise.base.variables import Variable
from stackwise.checkpoints.pinned import pin
from stackwise.config import configurable
from stackwise.distributed import FullyShard, meshes
from stackwise.distributed.layout import Layout, Sharding
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Array
from stackwise.interop import adapters, folders
from stackwise.interop.families import family_class, family_of
from stackwise.interop.families.family import Config, Family, Head
from stackwise.interop.families.mapping import tensors_by_address
from stackwise.interop.folders import COMPANION_FILES, CONFIG_FILE
from stackwise.interop.settings import generation_settings, warn_of_unknown_settings
from stackwise.interop.template import Address, Template, arrays_of
from stackwise.interop.tensors import TensorFiles, fetch_tensor_files, row_slices, write_arrays
from stackwise.layers.adapters.quantization import Int8Dense, Int8Embedding, Quantization, as_int8
from stackwise.storage import as_path, is_file


@configurable("trax.interop")
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    head: Head | None = None,
    revision: str | None = None,
    dropout: float = 0.0,
    dtype: Precision = "float32",
    quantize: Quantization | None = None,
    mesh: meshes.MeshOrSizes | None = None,
    sharding: Sharding = FullyShard,
) -> tl.Layer:
    """Returns a pretrained model as a tree of layers.

    The weights must be safetensors, and no code from the folder is run. They go to their devices
    one array at a time. A setting that cannot be reproduced is refused, and an unknown one gets a
    warning. The model is in train mode, which without `dropout` gives the numbers of eval mode.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub, which needs the extra `hf`.
        head: By default the folder's own. 'embedding' gives one vector for each text or image.
        revision: A commit, a branch or a tag on the Hub.
        dropout: The rate for fine-tuning.
        dtype: That in which the matrices are kept. Inputs, outputs and sums stay float32.
        quantize: 'int8' gives the model of `with_quantized`, and never holds all of it in float32.
        mesh: The devices, as for `Loop`; by default all. `{'batch': 1}` takes only the first.
        sharding: How the weights are divided among them, until a `Loop` divides them its own way.
    """
    if dtype not in get_args(Precision):
        raise ValueError(f"dtype must be 'float32' or 'bfloat16'; got {dtype!r}.")
    name_or_folder, revision, adapter = adapters.base_and_adapter(name_or_folder, revision)
    family = family_in(name_or_folder, head=head, revision=revision)
    loader = _Loader(family, dropout, quantize, mesh, sharding)
    warn_of_unknown_settings(family)

    # The large files come last, so that an unsupported model is refused before their download.
    fetch_tensor_files(name_or_folder, family.config.path.parent)
    with TensorFiles(family) as files:
        if (tied := family.tied_tensors()) and not files.can_tie(*tied):
            family = _untied(family, *tied)
            loader = _Loader(family, dropout, quantize, mesh, sharding)
        model = loader.load(files, dtype)
    origin = _origin(name_or_folder, family)
    if "revision" in origin:  # A run's checkpoints then leave out those that stay frozen.
        pin(arrays_of(model).values(), origin["name"], origin["revision"])
    declare(model, origin=json.dumps(origin))
    return model if adapter is None else adapters.load_adapter(model, adapter)


def family_in(
    name_or_folder: str | os.PathLike[str], *, head: Head | None = None, revision: str | None = None
) -> Family:
    """Returns what a model's small files describe. They lie beside its `config.path`."""
    return family_of(_config_in(name_or_folder, revision), head)


def _config_in(name_or_folder: str | os.PathLike[str], revision: str | None) -> Config:
    folder = folders.fetch_folder(name_or_folder, [CONFIG_FILE, *COMPANION_FILES], revision)
    return Config(folders.read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)


def _untied(family: Family, head: str, table: str) -> Family:
    config = family.config
    warnings.warn(
        f"{config.path} ties {head} to {table}, but the files hold different values for them. As "
        "in transformers, both are used. Set tie_word_embeddings to false there.",
        stacklevel=4,
    )
    return family_of(Config(config | {"tie_word_embeddings": False}, config.path), family.head)


def _origin(name_or_folder: str | os.PathLike[str], family: Family) -> dict[str, Any]:
    folder = family.config.path.parent
    origin = {"folder": str(folder.absolute()), "config": family.config, "head": family.head}
    if family.head in ("language_model", "seq2seq"):
        origin["generation"] = generation_settings(family.config)
    if not as_path(name_or_folder).is_dir():  # The Hub's cache names a folder after its commit.
        origin |= {"name": str(name_or_folder), "revision": folder.name}
    return origin


class _Loader:
    """A family's model without weights, and the way of each tensor into it."""

    def __init__(
        self,
        family: Family,
        dropout: float,
        quantize: Quantization | None,
        mesh: meshes.MeshOrSizes | None,
        sharding: Sharding,
    ) -> None:
        model = family.build(dropout)
        self._template = Template(model, family.input_signature())
        self._signatures, self._ignored = self._template.signatures, family.ignored_tensors
        self._tensors = tensors_by_address(family.mapping(), self._signatures)
        if quantize is not None:
            model = tl.with_quantized(family.build(dropout), quantize)
            self._template = Template(model, family.input_signature())
        n_devices = meshes.default_device_count() if mesh is None else None
        self._layout = Layout(model, meshes.requested_mesh(n_devices, mesh), sharding)

    def load(self, files: TensorFiles, dtype: Precision) -> tl.Layer:
        """Returns the model. The host holds one array at a time."""
        files.require(self._tensors.values(), self._ignored)
        arrays: dict[Address, Array] = {}
        for address in self._tensors:
            arrays |= self._arrays_for(address, files, dtype)
        return self._template.fill(arrays)

    def _arrays_for(
        self, address: Address, files: TensorFiles, dtype: Precision
    ) -> dict[Address, Array]:
        """Returns one array of the files, or the quantized pair that stands for it."""
        tensor, signature = self._tensors[address], self._signatures[address]
        layer = self._template.layer_at(address)
        variable = layer.own_weights if address.kind == "weights" else layer.own_state
        if address in self._template.signatures:
            kept = dtype if address.kind == "weights" else "float32"
            return {address: self._placed(variable, files.read(tensor, signature, kept))}
        assert isinstance(layer, (Int8Dense, Int8Embedding))
        pair = _as_int8_in_pieces(files.read(tensor, signature, "float32"), layer.shared_axis)
        return {
            address._replace(position=(*address.position, i)): self._placed(variable, array)
            for i, array in enumerate(pair)
        }

    def _placed(self, variable: Variable, array: np.ndarray) -> Array:
        layout = self._layout
        placed = (
            layout.placed_weights(variable, array) if layout.mesh else active().from_host(array)
        )
        if fastmath.is_backend("jax"):  # Or arrays could queue up on the host.
            placed.block_until_ready()
        return placed


def _as_int8_in_pieces(matrix: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `as_int8(matrix, axis)`, which at once would make several copies of the matrix."""
    integers = np.empty(matrix.shape, np.int8)
    rows, integer_rows = (np.moveaxis(x, axis, 1) for x in (matrix, integers))
    scales = np.empty(len(rows), np.float32)
    with fastmath.use_backend("numpy"):
        for piece in row_slices(rows.shape):
            integer_rows[piece], scales[piece] = as_int8(rows[piece], axis=1)
    return integers, scales


@configurable("trax.interop")
def pad_id(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> int:
    """Returns the id to pad a pretrained model's inputs with, which an encoder masks."""
    base, revision, _ = adapters.base_and_adapter(name_or_folder, revision)
    config = _config_in(base, revision)
    family = family_class(config)
    return family(config, family.heads[0]).pad_id  # The folder's own head may be unsupported.


def save_pretrained(model: tl.Layer, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that transformers loads, with the tokenizer that came with the model.

    The model comes from `from_pretrained`, and may have been trained. `LoRA` is merged in.
    """
    if not model.traits.origin:
        raise ValueError(
            "Only a model from `from_pretrained` has a form in transformers, and only without a "
            "new head. Export this one as StableHLO."
        )
    origin = json.loads(model.traits.origin)
    source, target = as_path(origin["folder"]), as_path(folder)
    config = Config(origin["config"], source / CONFIG_FILE)
    family = family_of(config, origin.get("head"))
    template = Template(family.build(dropout=0.0), family.input_signature())
    tensors = tensors_by_address(family.mapping(), template.signatures)

    model = tl.with_lora_merged(model)
    if not template.fits(model):
        raise ValueError(
            "The model's layers have been replaced or quantized, so transformers has no form for "
            "it. Use `save_to_file` or `interop.export`."
        )
    if is_file(target / "config.gin"):
        raise FileExistsError(f"{target} is a run, whose checkpoint would be lost. Use another.")
    if is_file(target / adapters.ADAPTER_FILE):
        raise FileExistsError(
            f"{target} holds an adapter, which would be applied to these weights too. Use another."
        )
    write_arrays(target, tensors, arrays_of(model))
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    folders.write_json(target / CONFIG_FILE, family.config_to_save() | dtypes)
    folders.copy_companion_files(source, target)
