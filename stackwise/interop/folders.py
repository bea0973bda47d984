"""Finds a model's folder, on a disk, in a bucket or on the Hub, and handles its small files."""

import contextlib
import importlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stackwise.checkpoints.files import replacing
from stackwise.data.run_files import current_files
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
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    TOKENIZER_FILE,
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def fetch_folder(
    name_or_folder: str | os.PathLike[str], patterns: Sequence[str], revision: str | None = None
) -> Path:
    """Returns a folder as it is. For a name on the Hub, it downloads the files that match first.

    The result is then named after its commit. Within a run, a branch or a tag always means the
    commit that it meant when the run first asked for it.
    """
    folder, name = as_path(name_or_folder), str(name_or_folder)
    if folder.is_dir():
        return folder
    if not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(f"{name} is no folder, and no model's name like 'owner/model'.")
    if revision is not None and _COMMIT.fullmatch(revision):
        return _download(name, patterns, revision)
    commits, key = current_files().commits, name if revision is None else f"{name}@{revision}"
    folder = _download(name, patterns, commits.get(key, revision))
    commits[key] = folder.name
    return folder


def fetch_more(
    name_or_folder: str | os.PathLike[str], folder: Path, patterns: Sequence[str]
) -> None:
    """Adds files to a folder that `fetch_folder` returned, from the same commit."""
    if not as_path(name_or_folder).is_dir():
        _download(str(name_or_folder), patterns, folder.name)


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    wanted = [CONFIG_FILE, *patterns]  # The Hub's library complains if no file matches.
    try:
        with _one_bar(name) as bar:
            return Path(
                hub.snapshot_download(
                    name, revision=revision, allow_patterns=wanted, tqdm_class=bar
                )
            )
    except Exception as error:  # The Hub's errors and its HTTP library's share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        it = "it" if revision is None else f"its revision {revision}"
        raise FileNotFoundError(
            f"{name} is no folder, and the Hugging Face Hub does not give {it} ({reason}). Check "
            "the name and the network; for a gated model, set HF_TOKEN."
        ) from error


@contextlib.contextmanager
def _one_bar(title: str) -> Iterator[type]:
    """Yields a class for the Hub's progress bars, of which only that of all the bytes shows.

    It shows on a terminal, once there is something to download, and is cleared at the end.
    """
    base: Any = importlib.import_module("huggingface_hub.utils").tqdm
    with contextlib.ExitStack() as bars:

        class Bar(base):  # type: ignore[misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                if options.get("name") != "huggingface_hub.snapshot_download":
                    options["disable"] = True
                layout = f"Downloading {title} {{bar}} {{n_fmt}}B/{{total_fmt}}B {{remaining}} left"
                super().__init__(*args, **options | {"bar_format": layout, "leave": False})
                bars.callback(self.close)

            def display(self, *args: Any, **options: Any) -> bool:
                return bool(self.total and super().display(*args, **options))

        yield Bar


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file. A syntax error names the file and the line."""
    try:
        return json.loads("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from error


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or `{}` if there is no such file."""
    settings = read_json(path) if is_file(path) else {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, with named settings. Restore it.")
    return settings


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
