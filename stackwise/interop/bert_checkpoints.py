"""Reads the weights for `models.BERT`, from Google's checkpoints and from Hugging Face's folders.

Tensors go by the names of Google's release here.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from stackwise.errors import CheckpointError
from stackwise.extras import import_extra
from stackwise.interop.families.family import Config
from stackwise.interop.families.mapping import Tensor
from stackwise.interop.folders import CONFIG_FILE, read_settings
from stackwise.interop.pretrained import family_in
from stackwise.interop.tensors import TensorFiles, fetch_tensor_files
from stackwise.storage import local_path

_ON_THE_HUB = {"bert-base-uncased": "google-bert/bert-base-uncased"}
_RELEASED_CHECKPOINT = "bert_model.ckpt"
_RELEASED_CONFIG = "bert_config.json"
_RELEASED_HEAD_WIDTH = 64
# What `models.BERT` computes, in the words of a config.
_FIXED_SETTINGS = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "pad_token_id": 0,
}


def read_bert_weights(source: str) -> dict[str, np.ndarray]:
    """Returns the weights up to the pooler, in the order and the shapes of `models.BERT`.

    `source` is what `PretrainedBERT` takes as `init_checkpoint`.
    """
    path = local_path(source, "BERT's init_checkpoint")
    if (path / CONFIG_FILE).is_file():
        return _from_hugging_face(str(path))
    if Path(path, f"{_RELEASED_CHECKPOINT}.index").is_file():
        return _from_tensorflow(path / _RELEASED_CHECKPOINT)
    if Path(f"{path}.index").is_file() or (path / "checkpoint").is_file():
        return _from_tensorflow(path)
    if source in _ON_THE_HUB:
        return _from_hugging_face(_ON_THE_HUB[source])
    raise FileNotFoundError(
        f"There is no checkpoint at {source}. Give 'bert-base-uncased', a folder with a "
        f"{CONFIG_FILE}, or a TensorFlow checkpoint such as 'folder/{_RELEASED_CHECKPOINT}'."
    )


def _from_hugging_face(name_or_folder: str) -> dict[str, np.ndarray]:
    family = family_in(name_or_folder, head="none")
    config = family.config
    _require_plain_bert(config)
    fetch_tensor_files(name_or_folder, config.path.parent)
    stored = {name: _in_transformers(name) for name in _names(config["num_hidden_layers"])}
    with TensorFiles(family) as files:
        files.require(map(Tensor, stored.values()), ignored=["*"])
        tensors = {name: files.as_stored(stored[name]) for name in stored}
    tensors = {name: x.T if name.endswith("kernel") else x for name, x in tensors.items()}
    return _by_head(tensors, config["num_attention_heads"])


def _in_transformers(name: str) -> str:
    name = re.sub(r"_embeddings$", "_embeddings/weight", name).replace("layer_", "layer/")
    return re.sub(r"(kernel|gamma)$", "weight", name).replace("beta", "bias").replace("/", ".")


def _from_tensorflow(path: Path) -> dict[str, np.ndarray]:
    config_path = (path if path.is_dir() else path.parent) / _RELEASED_CONFIG
    config = Config(read_settings(config_path), config_path)
    _require_plain_bert(config)
    tf = import_extra("tensorflow", "tensorflow")
    try:
        reader = tf.train.load_checkpoint(str(path))
        blocks = re.findall(r"bert/encoder/layer_\d+", " ".join(reader.get_variable_to_shape_map()))
        tensors = {name: reader.get_tensor(name) for name in _names(len(set(blocks)))}
    except (tf.errors.OpError, IndexError, ValueError) as error:  # A cut file gives the second.
        raise CheckpointError(
            f"{path} is no whole checkpoint of Google's BERT ({error}). Download it again."
        ) from error
    depth = len(tensors["bert/pooler/dense/bias"])
    if "num_attention_heads" not in config and depth % _RELEASED_HEAD_WIDTH:
        raise CheckpointError(
            f"{path} does not say how many heads it has. Put num_attention_heads in {config_path}."
        )
    return _by_head(tensors, config.get("num_attention_heads", depth // _RELEASED_HEAD_WIDTH))


def _require_plain_bert(config: Config) -> None:
    for key, value in _FIXED_SETTINGS.items():
        config.one_of(key, [value], default=value)


def _names(n_blocks: int) -> Iterator[str]:
    """Yields the tensors' names, in the order of the model's weights."""
    tables = ["word_embeddings", "token_type_embeddings", "position_embeddings"]
    norm, dense = ["LayerNorm/gamma", "LayerNorm/beta"], ["dense/kernel", "dense/bias"]
    projections = ["self/query", "self/key", "self/value", "output/dense"]
    block = [
        *(f"attention/{name}/{kind}" for kind in ("kernel", "bias") for name in projections),
        *(f"attention/output/{name}" for name in norm),
        *(f"intermediate/{name}" for name in dense),
        *(f"output/{name}" for name in dense + norm),
    ]
    yield from (f"bert/embeddings/{name}" for name in tables + norm)
    yield from (f"bert/encoder/layer_{i}/{name}" for i in range(n_blocks) for name in block)
    yield from (f"bert/pooler/{name}" for name in dense)


def _by_head(tensors: Mapping[str, np.ndarray], n_heads: int) -> dict[str, np.ndarray]:
    """Returns float32 arrays, in which those of attention have the heads as a new first axis."""

    def arranged(name: str, x: np.ndarray) -> np.ndarray:
        if "attention/self/" in name:
            return np.stack(np.split(x, n_heads, axis=-1))
        if name.endswith("attention/output/dense/kernel"):
            return np.stack(np.split(x, n_heads, axis=0))
        return x

    return {name: np.asarray(arranged(name, x), np.float32, "C") for name, x in tensors.items()}
