"""Reads and writes Hugging Face's model folders, with neither PyTorch nor transformers."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors looks up.)
import numpy as np
import safetensors
import safetensors.numpy

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.paths import walk
from stackwise.base.traits import declare
from stackwise.checkpoints.files import naming_damage, replacing
from stackwise.config import configurable
from stackwise.data.bpe import tokenizer_from
from stackwise.distributed import to_host
from stackwise.errors import CheckpointError
from stackwise.extras import import_extra
from stackwise.interop.families import Family, Tensor, family_of
from stackwise.models.next_token import config_of
from stackwise.text_files import read_lines

_IDS = shapes.ShapeDtype((1, 1), np.int32)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPANIONS = (
    "added_tokens.json", "chat_template.jinja", "generation_config.json", "merges.txt",
    "special_tokens_map.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json",
    "vocab.json",
)  # fmt: skip
_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|inv_freq)|lm_head\.weight")


@configurable("trax.interop")
def from_pretrained(name_or_folder: str | os.PathLike[str], *, dropout: float = 0.0) -> tl.Layer:
    """Returns a `models.GPT2` or a `models.Llama` with pretrained weights, in float32.

    It takes the model types gpt2, llama, mistral and qwen2, saved as safetensors. It runs none of
    their code. The model is in train mode, which without `dropout` equals eval mode.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub, which needs the extra `hf`.
        dropout: The rate for fine-tuning.
    """
    folder = _folder(name_or_folder, ["config.json", *_COMPANIONS])
    config = _read_json(folder / "config.json")
    try:
        family = family_of(config, dropout)
    except KeyError as error:
        raise ValueError(f"{folder / 'config.json'} lacks {error}. Restore it.") from error
    _folder(name_or_folder, [_INDEX, "model*.safetensors"])
    model = family.model
    template, _ = model.weights_and_state_signature(_IDS)
    arrays = _read_arrays(folder, family, fastmath.tree_leaves(template))
    model.weights = fastmath.tree_unflatten(arrays, template)[0]
    for layer, _, _ in walk(model):
        layer.own_weights.is_initialised = layer.own_state.is_initialised = True
    return declare(model, origin=json.dumps({"folder": str(folder.absolute()), "config": config}))


@configurable("trax.interop")
def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Any:
    """Returns the `tokenizers.Tokenizer` of a pretrained model or of a run. It needs `hf`."""
    return tokenizer_from(
        _read_json(_folder(name_or_folder, ["tokenizer.json"]) / "tokenizer.json")
    )


def save_pretrained(model: tl.Layer, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that transformers loads, with the tokenizer that came with the model.

    The model comes from `from_pretrained`, and may have been trained. `LoRA` is merged in.
    """
    if not (config := config_of(model)):
        raise ValueError("Only a model from `from_pretrained` has a form in transformers.")
    model, family = tl.with_lora_merged(model), family_of(config, 0.0)
    template, _ = family.model.weights_and_state_signature(_IDS)
    arrays = fastmath.tree_leaves(to_host(model.weights))
    has_its_shapes = [x.shape for x in arrays] == [x.shape for x in fastmath.tree_leaves(template)]
    if not has_its_shapes or list(tl.find_layers(model)) != list(tl.find_layers(family.model)):
        raise ValueError(
            "The model's layers have been replaced, so transformers has no form for it. Use "
            "`save_to_file` or `interop.export`."
        )
    parts: dict[str, list[np.ndarray]] = {}
    for tensor, x in zip(family.tensors, arrays, strict=True):
        parts.setdefault(tensor.name, []).append(x.T if tensor.is_transposed else x)
    tensors = {
        k: np.ascontiguousarray(np.concatenate(xs, -1), np.float32) for k, xs in parts.items()
    }

    target, source = (
        Path(folder).expanduser(),
        Path(json.loads(model.traits.origin or "")["folder"]),
    )
    if (target / "config.gin").exists():
        raise FileExistsError(f"{target} is a run, whose checkpoint would be lost. Use another.")
    with replacing(target / _WEIGHTS) as partial:
        safetensors.numpy.save_file(tensors, partial, {"format": "pt"})
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    with replacing(target / "config.json") as partial:
        partial.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for name in _COMPANIONS:
        with contextlib.suppress(FileNotFoundError, shutil.SameFileError):
            shutil.copyfile(source / name, target / name)


def _folder(name_or_folder: str | os.PathLike[str], patterns: list[str]) -> Path:
    if (path := Path(name_or_folder).expanduser()).is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name := str(name_or_folder)):
        raise FileNotFoundError(f"{name} is no folder, and no model's name like 'owner/model'.")
    hub = import_extra("huggingface_hub", "hf")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Those of its HTTP library have no base in common with its own.
        raise FileNotFoundError(
            f"{name} is no folder, and the Hugging Face Hub does not give it "
            f"({str(error).strip().splitlines()[0]}). Check the name and the network; for a gated "
            "model, set HF_TOKEN."
        ) from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from error


def _read_arrays(folder: Path, family: Family, wanted: list[shapes.ShapeDtype]) -> list[Any]:
    names = [_WEIGHTS]
    if not (folder / _WEIGHTS).exists():
        if not (folder / _INDEX).exists():
            raise FileNotFoundError(
                f"{folder} has no {_WEIGHTS}. Pickled weights are not read, since they can run "
                "code; convert them with transformers' `save_pretrained`."
            )
        names = sorted({Path(x).name for x in _read_json(folder / _INDEX)["weight_map"].values()})
    with contextlib.ExitStack() as files:
        places: dict[str, tuple[Any, str]] = {}
        for name in names:
            with naming_damage(folder / name):
                file = files.enter_context(safetensors.safe_open(folder / name, framework="np"))
            keys = file.keys()
            places |= {key.removeprefix(family.prefix): (file, key) for key in keys}
        used = {tensor.name.removeprefix(family.prefix) for tensor in family.tensors}
        unused = {name for name in places.keys() - used if not _DERIVED.fullmatch(name)}
        if odd := sorted(used - places.keys() or unused):
            verb = "lacks" if odd[0] in used else "has the unknown tensor"
            raise CheckpointError(
                f"{folder} is no language model as its config says: it {verb} {odd[0]}."
            )

        def array(tensor: Tensor, shape: tuple[int, ...]) -> Any:
            file, key = places[tensor.name.removeprefix(family.prefix)]
            x = file.get_tensor(key)
            x = x if tensor.third is None else np.array_split(x, 3, axis=-1)[tensor.third]
            x = x.T if tensor.is_transposed else x
            if x.shape != shape or "float" not in x.dtype.name:
                raise CheckpointError(
                    f"{folder}: {key} gives {shapes.describe(x)}, but its config needs floats "
                    f"{list(shape)}."
                )
            return fastmath.numpy.asarray(np.ascontiguousarray(x, np.float32))

        return [array(x, like.shape) for x, like in zip(family.tensors, wanted, strict=True)]
