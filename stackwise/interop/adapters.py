"""Reads and writes LoRA adapters in the format of Hugging Face's PEFT.

PEFT adapts *modules*, each of which has one matrix in the model's files. It keeps `lora_A` of
`[rank, inputs]` and `lora_B` of `[outputs, rank]` for it, however that matrix is laid out. A
family's mapping says which `Dense` stands for a module, or which several do if it is fused.
"""

import collections
import functools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors looks up.)
import numpy as np
import safetensors.numpy

from stackwise import layers as tl
from stackwise.base.paths import walk
from stackwise.checkpoints.files import naming_damage, replacing
from stackwise.config import configurable
from stackwise.distributed import to_host
from stackwise.errors import CheckpointError
from stackwise.interop import folders
from stackwise.interop.families import family_of
from stackwise.interop.families.family import Config
from stackwise.interop.families.mapping import TRANSPOSED, UNCHANGED, WHOLE, tensors_by_address
from stackwise.interop.template import Template, arrays_of
from stackwise.interop.tensors import TensorFiles
from stackwise.layers.adapters.lora import Factors, with_factors, without_lora
from stackwise.storage import as_path, is_file, local_copy

ADAPTER_FILE = "adapter_config.json"
_TENSOR_FILE = "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# Any other setting must be off. Those of the second group change no number of a trained adapter.
_KNOWN_SETTINGS = {
    *("alpha_pattern", "bias", "exclude_modules", "init_lora_weights", "layers_to_transform"),
    *("lora_alpha", "peft_type", "r", "rank_pattern", "target_modules", "use_rslora"),
} | {
    *("auto_mapping", "base_model_name_or_path", "eva_config", "fan_in_fan_out", "inference_mode"),
    *("layers_pattern", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size"),
    *("revision", "runtime_config", "task_type"),
}
_TASK_TYPES = {"language_model": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
# In transformers 5 some modules have new names, which adapters use, but the models' files do not.
_PROJECTIONS = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}
_RENAMED = {
    "dinov2": _PROJECTIONS,
    "vit": _PROJECTIONS
    | {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"},
}


@configurable("trax.interop")
def load_adapter(
    model: tl.Layer, name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> tl.Layer:
    """Returns a copy of a pretrained model with PEFT's adapter as `LoRA`, and all else frozen.

    Only plain LoRA on linear modules can be loaded. DoRA, `modules_to_save`, trained biases and the
    like are refused by name.
    """
    base = _Base(model)
    folder = folders.fetch_folder(name_or_folder, [ADAPTER_FILE, _TENSOR_FILE], revision)
    config = _read_config(folder)
    factors: dict[int, Factors] = {}
    for name, pair in _read_pairs(folder).items():
        if (module := base.module_named(name)) is None:
            raise CheckpointError(
                f"{folder} has an adapter for {name}, which is no `Dense` in this model. Load it "
                "onto the model that it was trained on; embeddings and tied heads cannot have one."
            )
        rank, scale = _rank_and_scale(config, name)
        needed = {"A": (rank, module.n_inputs), "B": (len(module.layers) * module.n_units, rank)}
        if (found := {factor: x.shape for factor, x in pair.items()}) != needed:
            raise CheckpointError(
                f"{folder}: the factors of {name} are {found}, but the model and {ADAPTER_FILE} "
                f"need {needed}. Load it onto the model that it was trained on."
            )
        for layer, up in zip(module.layers, np.split(pair["B"], len(module.layers)), strict=True):
            factors[id(layer)] = Factors(pair["A"].T, up.T, scale)
    return with_factors(model, factors)


def save_adapter(model: tl.Layer, folder: str | os.PathLike[str]) -> None:
    """Writes the `LoRA` of a pretrained model for PEFT, with the base's name and its tokenizer.

    The model's other weights must be as they were loaded.
    """
    base, target = _Base(model), as_path(folder)
    adapted = {
        name: module
        for name, module in base.modules.items()
        if any(isinstance(layer, tl.LoRA) for layer in module.layers)
    }
    known = {id(layer) for module in adapted.values() for layer in module.layers}
    if lost := [path for path, x in tl.find_layers(model, tl.LoRA).items() if id(x) not in known]:
        raise ValueError(f"PEFT has no form for {lost[0]}. Use `save_pretrained`, which merges it.")
    if not adapted:
        raise ValueError("The model has no `LoRA`, so it has no adapter. Use `save_pretrained`.")
    base.require_unchanged()
    if is_file(target / "config.gin") or is_file(target / folders.CONFIG_FILE):
        raise FileExistsError(f"{target} holds a model or a run, which would change. Use another.")

    tensors, ranks, alphas = {}, {}, {}
    for name, module in adapted.items():
        down, up, scale = _fused(module)
        ranks[name], alphas[name] = len(up), round(scale * len(up), 9)
        for factor, array in {"A": down.T, "B": up.T}.items():
            key = f"base_model.model.{name}.lora_{factor}.weight"
            tensors[key] = np.asarray(array, np.float32, order="C")
    rank, alpha = (collections.Counter(x.values()).most_common(1)[0][0] for x in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(base.family.head),
        "base_model_name_or_path": base.origin.get("name", base.origin["folder"]),
        "revision": base.origin.get("revision"),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, x in ranks.items() if x != rank},
        "alpha_pattern": {name: x for name, x in alphas.items() if x != alpha},
        "target_modules": list(adapted),
        "fan_in_fan_out": any(module.has_inputs_first for module in adapted.values()),
    }
    with replacing(target / _TENSOR_FILE) as partial:
        safetensors.numpy.save_file(tensors, partial, {"format": "pt"})
    folders.write_json(target / ADAPTER_FILE, config)
    folders.copy_companion_files(base.folder, target)


def base_and_adapter(
    name_or_folder: str | os.PathLike[str], revision: str | None
) -> tuple[str | os.PathLike[str], str | None, Path | None]:
    """Returns the name and the revision of a model's weights, and its adapter's folder, if any."""
    files = [folders.CONFIG_FILE, ADAPTER_FILE, _TENSOR_FILE]
    folder = folders.fetch_folder(name_or_folder, files, revision)
    if not as_path(name_or_folder).is_dir():  # Its other files must come from the same commit.
        revision = folder.name
    if not is_file(folder / ADAPTER_FILE):
        return name_or_folder, revision, None
    config = _read_config(folder)
    if is_file(folder / folders.CONFIG_FILE):
        return name_or_folder, revision, folder
    if not config.get("base_model_name_or_path"):
        raise ValueError(f"{config.path} names no base model. Load that, and call `load_adapter`.")
    return config["base_model_name_or_path"], config.get("revision"), folder


class _Module(NamedTuple):
    """A linear module, whose outputs are those of its layers, each of `[n_inputs, n_units]`."""

    layers: list[tl.Layer]
    n_inputs: int
    n_units: int
    has_inputs_first: bool


class _Base:
    """What a pretrained model was loaded from.

    Attributes:
        modules: Its linear modules by their names in transformers, with the model's present layers.
    """

    def __init__(self, model: tl.Layer) -> None:
        if not model.traits.origin:
            raise ValueError("Only a model from `from_pretrained` has a form in PEFT.")
        self._model, self.origin = model, json.loads(model.traits.origin)
        self.folder = as_path(self.origin["folder"])
        config = Config(self.origin["config"], self.folder / folders.CONFIG_FILE)
        self.family = family_of(config, self.origin.get("head"))
        blank = self.family.build(dropout=0.0)
        self._indices = {path: indices for _, indices, path in walk(blank)}
        if list(tl.find_layers(without_lora(model))) != list(self._indices):
            raise ValueError("The model's layers have been replaced, so PEFT has no form for it.")
        self._template = Template(blank, self.family.input_signature())
        self._tensors = tensors_by_address(self.family.mapping(), self._template.signatures)

    @functools.cached_property
    def modules(self) -> dict[str, _Module]:
        layers = {indices: layer for layer, indices, _ in walk(self._model)}
        # Without a head, transformers' modules do not have the prefix.
        prefix = self.family.optional_prefix if self.family.head in ("none", "embedding") else ""
        modules: dict[str, _Module] = {}
        for address, tensor in sorted(self._tensors.items(), key=lambda x: x[1].part.index):
            shape = self._template.signatures[address].shape
            output_axes = {UNCHANGED: (1, -1), TRANSPOSED: (0, -2)}.get(tensor.transform, ())
            is_linear = bool(output_axes) and (
                tensor.part == WHOLE or tensor.part.axis in output_axes
            )
            if is_linear and len(shape) == 2 and type(self._template.layer_at(address)) is tl.Dense:
                name = self._module_of(tensor.name.removeprefix(prefix))
                new = _Module([], shape[0], shape[1], tensor.transform == UNCHANGED)
                modules.setdefault(name, new).layers.append(layers[self._indices[address.path]])
        return modules

    def module_named(self, name: str) -> _Module | None:
        """Finds a module by its old or its new name, in a model with or without a head."""
        prefix = self.family.optional_prefix
        bare = self._module_of(self.family.tensor_name(f"{name}.weight").removeprefix(prefix))
        return self.modules.get(bare) or self.modules.get(prefix + bare)

    def _module_of(self, tensor_name: str) -> str:
        for old, new in _RENAMED.get(self.family.config["model_type"], {}).items():
            tensor_name = tensor_name.replace(old, new)
        return tensor_name.removesuffix(".weight")

    def require_unchanged(self) -> None:
        """Refuses a model that differs from its files by more than its adapters."""
        arrays = arrays_of(without_lora(self._model))
        with TensorFiles(self.family) as files:
            if tied := self.family.tied_tensors():
                files.can_tie(*tied)  # Finds the table, if it is stored under the head's name.
            files.require(self._tensors.values(), ignored=["*"])
            for address, tensor in self._tensors.items():
                if address not in arrays:  # It is quantized, and so cannot have been trained.
                    continue
                array = to_host(arrays[address])
                stored = files.read(tensor, self._template.signatures[address], "float32")
                if not np.array_equal(array, stored.astype(array.dtype), equal_nan=True):
                    raise ValueError(
                        f"{tensor.name} is not as in {self.folder}, and an adapter would lose "
                        "that. Use `save_pretrained`."
                    )


def _read_config(folder: Path) -> Config:
    if not is_file(path := folder / ADAPTER_FILE):
        raise FileNotFoundError(f"{folder} has no {ADAPTER_FILE}. Give the folder of an adapter.")
    config = Config(folders.read_json(path), path)
    supported: dict[str, list[Any]] = {
        "peft_type": ["LORA"],
        "bias": ["none"],
        # The other ways to start, such as PiSSA, change the base's weights too.
        "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
    }
    for key, value in config.items():
        if value not in supported.get(key, [value]) or (value and key not in _KNOWN_SETTINGS):
            raise NotImplementedError(
                f"{path}: {key} is {value!r}, but only a plain LoRA adapter can be loaded. Merge "
                "it with PEFT's `merge_and_unload`, and load the saved result."
            )
    return config


def _read_pairs(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """Returns the float32 factors 'A' and 'B' of each module."""
    if not is_file(path := folder / _TENSOR_FILE):
        raise FileNotFoundError(
            f"{folder} has no {_TENSOR_FILE}. A pickled adapter is not read, since it can run "
            "code; convert it with PEFT's `save_pretrained`."
        )
    with local_copy(path) as copy, naming_damage(path):
        tensors = safetensors.numpy.load_file(copy)
    if not tensors:
        raise CheckpointError(f"{path} is empty. Save the adapter again.")
    pairs: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise NotImplementedError(
                f"{path} has {name}, but only the factors of linear modules can be loaded. Merge "
                "the adapter with PEFT's `merge_and_unload`, and load the saved result."
            )
        pairs[match["module"]][match["factor"]] = tensor.astype(np.float32)
    return pairs


def _rank_and_scale(config: Config, module: str) -> tuple[int, float]:
    """Returns what the config says of a module. Of the patterns that fit, the first counts."""
    if not _is_target(config, module):
        raise CheckpointError(
            f"The adapter has factors for {module}, but by the target_modules, exclude_modules "
            f"and layers_to_transform of {config.path} it should have none. Restore that file."
        )

    def setting(key: str, patterns: str) -> Any:
        own = (config.get(patterns) or {}).items()
        fitting = (x for pattern, x in own if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(fitting, config.get(key, 8))

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _is_target(config: Config, module: str) -> bool:
    def is_among(names: str | Sequence[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or re.fullmatch(names, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets, blocks = config.get("target_modules") or ".*", config.get("layers_to_transform")
    if blocks not in (None, []) and module not in targets:
        indices = [int(part) for part in module.split(".") if part.isdigit()]
        if not np.isin(indices if config.get("layers_pattern") else indices[:1], blocks).any():
            return False
    return is_among(targets) and not is_among(config.get("exclude_modules") or ())


def _fused(module: _Module) -> Factors:
    """Joins the adapters of a module's layers exactly, as one whose rank is the sum of theirs."""
    own = {i: x.factors for i, x in enumerate(module.layers) if isinstance(x, tl.LoRA)}
    scale, last = max((x.scale for x in own.values()), key=abs) or 1.0, len(module.layers) - 1
    ups = [
        np.pad(to_host(x.up), [(0, 0), (i * module.n_units, (last - i) * module.n_units)])
        * (x.scale / scale)
        for i, x in own.items()
    ]
    return Factors(np.hstack([to_host(x.down) for x in own.values()]), np.vstack(ups), scale)
