"""Exports a run's model, with the files that encode its inputs and name its outputs."""

import json
import warnings
from pathlib import Path

import numpy as np

from stackwise import interop, shapes
from stackwise.base import Layer
from stackwise.base.stack import as_items
from stackwise.checkpoints.files import replacing
from stackwise.data.run_files import TOKENIZER, RunFiles
from stackwise.runs.folder import refuse_to_replace_a_runs_file

_PRIVATE_ARGUMENTS = ("source", "eval_source")  # Paths on the machine that trained.


def export_run(model: Layer, files: RunFiles, path: Path) -> list[Path]:
    """Implements `TrainedRun.export`."""
    refuse_to_replace_a_runs_file(path)
    is_text = TOKENIZER in files.texts or any(x.split == "end" for x in files.saved)
    _export(model, path, any_length=is_text and _takes_ids(model))
    if files.folder is not None and path.absolute().parent == files.folder:
        return []
    texts = dict(files.texts)
    if files.preset is not None:
        arguments = files.preset["arguments"].items()
        shown = {name: x for name, x in arguments if name not in _PRIVATE_ARGUMENTS}
        texts["inputs.json"] = json.dumps(files.preset | {"arguments": shown}, indent=2) + "\n"
    # With the model's name before theirs, several models can share a folder.
    companions = {path.with_name(f"{path.stem}.{name}"): text for name, text in texts.items()}
    for companion, text in companions.items():
        with replacing(companion) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))
    return list(companions)


def _takes_ids(model: Layer) -> bool:
    first = as_items(model.init_signature)[0]
    return isinstance(first, shapes.ShapeDtype) and np.issubdtype(first.dtype, np.integer)


def _export(model: Layer, path: Path, any_length: bool) -> None:
    try:
        interop.export(model, path, any_length=any_length)
    except ValueError as error:
        if not any_length:
            raise
        interop.export(model, path)
        warnings.warn(
            f"The exported model takes only the shapes that it was trained on. {error}",
            stacklevel=4,
        )
