"""Reads a chat template from a model's folder, as transformers does, or from a run's."""

import json
import os
import re
from pathlib import Path

from stackwise.base import Layer
from stackwise.config import configurable
from stackwise.data.chat_templates import FILE_NAME, ChatTemplate
from stackwise.interop import folders
from stackwise.interop.tokenizing import tokenizer_settings
from stackwise.storage import as_path, is_file, local_copy

_TEMPLATE_FILE = "chat_template.jinja"
_SETTINGS_FILE = "tokenizer_config.json"


@configurable("trax.interop")
def load_chat_template(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> ChatTemplate:
    """Returns the chat template of a pretrained model, or of a run of `chat_inputs`.

    A model's is its `chat_template.jinja`, or else the default one in its `tokenizer_config.json`.
    The arguments are those of `from_pretrained`.

    Raises:
        ValueError: If it has none.
    """
    files = [_TEMPLATE_FILE, _SETTINGS_FILE, "special_tokens_map.json"]
    folder = folders.fetch_folder(name_or_folder, files, revision)
    if is_file(folder / FILE_NAME) and not is_file(folder / folders.CONFIG_FILE):  # It is a run.
        return ChatTemplate(**folders.read_json(folder / FILE_NAME))
    if (source := _source_in(folder)) is None:
        raise ValueError(
            f"{name_or_folder} has no chat template, so it was not trained to converse. Use "
            "`stackwise generate`, or an instruction-tuned model such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    tokens = _special_tokens(folder)
    # For these two, transformers may have defaults in the code of the tokenizer's class.
    if missing := set(re.findall(r"\b[be]os_token\b", source)) - tokens.keys():
        raise ValueError(
            f"The chat template uses {min(missing)}, which {folder / _SETTINGS_FILE} does not "
            "give. Add it there, as null if there is none."
        )
    return ChatTemplate(source, {name: text for name, text in tokens.items() if text is not None})


def chat_template_folder(model: Layer, run_folder: Path | None = None) -> Path | None:
    """Returns the folder with a model's template, if any: its run's, or the one it came from."""
    if run_folder is not None and is_file(run_folder / FILE_NAME):
        return run_folder
    origin = model.traits.origin and as_path(json.loads(model.traits.origin)["folder"])
    return origin if origin and _source_in(origin) else None


def _source_in(folder: Path) -> str | None:
    if is_file(folder / _TEMPLATE_FILE):
        with local_copy(folder / _TEMPLATE_FILE) as file:
            return file.read_text(encoding="utf-8")
    source = tokenizer_settings(folder).get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    return (source.get("default") if isinstance(source, dict) else source) or None


def _special_tokens(folder: Path) -> dict[str, str | None]:
    """Returns the texts of tokens such as `bos_token`."""
    settings = tokenizer_settings(folder)
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and not isinstance(token, bool)
    }
