"""Finds a model's folder, on a disk, in a bucket or on the Hub, and handles its small files."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stackwise.checkpoints.files import replacing
from stackwise.extras import import_extra
from stackwise.storage import as_path, is_file, local_copy
from stackwise.text_files import read_lines

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
# The files that fine-tuning does not change, and that a saved model takes over from its source.
COMPANION_FILES = (
    "1_Pooling/config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "spiece.model",
    TOKENIZER_FILE,
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch_folder(
    name_or_folder: str | os.PathLike[str], patterns: Sequence[str], revision: str | None = None
) -> Path:
    """Returns a folder as it is. For a name on the Hub, it downloads the files that match first."""
    folder, name = as_path(name_or_folder), str(name_or_folder)
    if folder.is_dir():
        return folder
    if not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(f"{name} is no folder, and no model's name like 'owner/model'.")
    hub = import_extra("huggingface_hub", "hf")
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The Hub's errors and its HTTP library's share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is no folder, and the Hugging Face Hub does not give it ({reason}). Check "
            "the name and the network; for a gated model, set HF_TOKEN."
        ) from error


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file. A syntax error names the file and the line."""
    try:
        return json.loads("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from error


def write_json(path: Path, content: Any) -> None:
    """Writes a JSON file atomically."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def copy_companion_files(source: Path, target: Path) -> None:
    """Copies those of `COMPANION_FILES` that `source` has. The two folders may be the same."""
    if not source.is_dir():
        warnings.warn(
            f"The model came from {source}, which is gone, so files such as its tokenizer's were "
            f"not copied to {target}. Copy them from the original model.",
            stacklevel=3,
        )
        return
    for name in COMPANION_FILES:
        if is_file(source / name):
            with local_copy(source / name) as original, replacing(target / name) as partial:
                shutil.copyfile(original, partial)
