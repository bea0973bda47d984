"""Loads and saves Hugging Face's model folders, with neither PyTorch nor transformers.

A `Family` builds the model that a config describes, and maps its layers to tensor names. The
functions here check that mapping against the model, and move the arrays in either direction.
"""

import json
import os
from typing import get_args

import ml_dtypes
import numpy as np

from stackwise import fastmath
from stackwise import layers as tl
from stackwise.base.traits import declare
from stackwise.config import configurable
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.types import Array
from stackwise.interop import folders
from stackwise.interop.families import family_of
from stackwise.interop.families.family import Config, Family, Head
from stackwise.interop.families.mapping import tensors_by_address
from stackwise.interop.folders import COMPANION_FILES, CONFIG_FILE
from stackwise.interop.template import Address, Template, arrays_of
from stackwise.interop.tensors import TENSOR_FILES, read_arrays, write_arrays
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
) -> tl.Layer:
    """Returns a pretrained model as a tree of layers.

    The model type gpt2 gives a `models.GPT2`; llama, mistral and qwen2 give a `models.Llama`. The
    weights must be safetensors, and no code from the folder is run. The model is in train mode,
    which without `dropout` equals eval mode.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub, which needs the extra `hf`.
        head: By default the folder's own. 'embedding' gives one vector for each text or image.
        revision: A commit, a branch or a tag on the Hub.
        dropout: The rate for fine-tuning.
        dtype: That in which the matrices are kept. Inputs, outputs and sums stay float32.
        quantize: 'int8' gives the model of `with_quantized`, and never holds all of it in float32.
    """
    if dtype not in get_args(Precision):
        raise ValueError(f"dtype must be 'float32' or 'bfloat16'; got {dtype!r}.")
    family = family_in(name_or_folder, head=head, revision=revision)
    folder, config = family.config.path.parent, family.config
    template = Template(family.build(dropout), family.input_signature())
    tensors, signatures = (
        tensors_by_address(family.mapping(), template.signatures),
        template.signatures,
    )
    if quantize is not None:
        template = Template(
            tl.with_quantized(family.build(dropout), quantize), family.input_signature()
        )

    # The large files come last, so that an unsupported model is refused before their download.
    folders.fetch_folder(name_or_folder, TENSOR_FILES, revision)
    arrays: dict[Address, Array] = {}
    for address, array in read_arrays(folder, family, tensors, signatures):
        arrays |= _as_kept(template, address, array, dtype)
    model = template.fill(arrays)
    origin = {"folder": str(folder.absolute()), "config": config, "head": family.head}
    if not as_path(name_or_folder).is_dir():  # The Hub's cache names a folder after its commit.
        origin |= {"name": str(name_or_folder), "revision": folder.name}
    return declare(model, origin=json.dumps(origin))


def family_in(
    name_or_folder: str | os.PathLike[str], *, head: Head | None = None, revision: str | None = None
) -> Family:
    """Returns what a model's small files describe. They lie beside its `config.path`."""
    folder = folders.fetch_folder(name_or_folder, [CONFIG_FILE, *COMPANION_FILES], revision)
    return family_of(Config(folders.read_json(folder / CONFIG_FILE), folder / CONFIG_FILE), head)


def _as_kept(
    template: Template, address: Address, array: np.ndarray, dtype: Precision
) -> dict[Address, Array]:
    """Returns the arrays of the model that stand for one float32 array of the files."""
    if address in template.signatures:
        is_narrowed = dtype == "bfloat16" and array.ndim > 1 and array.dtype == np.float32
        kept = {address: array.astype(ml_dtypes.bfloat16) if is_narrowed else array}
    else:  # It is a quantized pair.
        layer = template.layer_at(address)
        assert isinstance(layer, (Int8Dense, Int8Embedding))
        with fastmath.use_backend("numpy"):
            pair = as_int8(array, layer.shared_axis)
        kept = {address._replace(position=(*address.position, i)): x for i, x in enumerate(pair)}
    return {address: fastmath.numpy.asarray(array) for address, array in kept.items()}


@configurable("trax.interop")
def pad_id(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> int:
    """Returns the id to pad a pretrained model's inputs with, which an encoder masks."""
    return family_in(name_or_folder, revision=revision).pad_id


def save_pretrained(model: tl.Layer, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that transformers loads, with the tokenizer that came with the model.

    The model comes from `from_pretrained`, and may have been trained. `LoRA` is merged in.
    """
    if not model.traits.origin:
        raise ValueError("Only a model from `from_pretrained` has a form in transformers.")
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
    write_arrays(target, tensors, arrays_of(model))
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    folders.write_json(target / CONFIG_FILE, family.config_to_save() | dtypes)
    folders.copy_companion_files(source, target)
