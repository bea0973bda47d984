"""llama.cpp, timed by its own `llama-bench`, which must be on the path.

That program feeds arbitrary ids and draws none, so only the model's speed is compared.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16", which safetensors looks up.)
import numpy as np
import safetensors.numpy

from benchmarks.runner import n_cores
from benchmarks.workloads import PRETRAINED, Workload

_TYPES = {"float32": gguf.GGMLQuantizationType.F32, "int8": gguf.GGMLQuantizationType.Q8_0}


def seconds_per_token(workload: Workload, n_repeats: int) -> list[float]:
    """Returns one time for each repeat of decoding from an empty context."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        _write_model(path, _TYPES[workload.stored_as])
        options = {"m": path, "p": 0, "n": workload.n_steps, "r": n_repeats, "t": n_cores()}
        flags = [str(x) for name, value in options.items() for x in (f"-{name}", value)]
        output = subprocess.check_output(["llama-bench", *flags, "-o", "json"])
    return [1 / rate for rate in json.loads(output)[0]["samples_ts"]]


def _write_model(path: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    files = ["config.json", "model.safetensors"]
    source = Path(huggingface_hub.snapshot_download(PRETRAINED, allow_patterns=files))
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in safetensors.numpy.load_file(source / "model.safetensors").items():
        kind = matrix_type if array.ndim > 1 else gguf.GGMLQuantizationType.F32
        stored = gguf.quants.quantize(array.astype(np.float32), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
