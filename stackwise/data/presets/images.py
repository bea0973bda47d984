"""Inputs from image files."""

import functools
import os

import gin

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.fields import ImageField
from stackwise.data.fields.images import suitable_shape
from stackwise.data.fields.preprocessing import Preprocessing, checked, for_size
from stackwise.data.file_inputs import FileInputs
from stackwise.data.presets.targets import TaskName, infer_task, known_task, target_field
from stackwise.data.readers.images import split_folders
from stackwise.data.readers.rows import as_names
from stackwise.data.readers.sources import Reading, Source, require_a_source
from stackwise.data.task import Task, read_task
from stackwise.storage import local_path

PREPROCESSING = "preprocessing.json"
_SHAPE = "image_shape.json"


@configurable("trax.data")
def image_inputs(
    source: Source = gin.REQUIRED,
    *,
    input_columns: str | list[str] = "image",
    label_column: str = "label",
    task: TaskName = "auto",
    size: int | None = None,
    preprocessing: Preprocessing | None = None,
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 64,
    header: bool = True,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(images, labels, weights)`, with images `[batch, height, width, channels]`.

    The images may have any size and colour mode. Each is decoded once, turned upright, resized, and
    kept in a temporary file; its values are from 0 to 1. It needs the extra `images`. The other
    arguments are those of `text_classification_inputs`.

    Args:
        source: A folder with a folder for each class; or one with such folders `train` and perhaps
            `val`. Or a table of paths, which start at its own folder; or rows with images.
        input_columns: A table's one column of images.
        size: The height and the width; by default the usual ones, scaled to at most 64.
        preprocessing: That of a pretrained model, from `interop.load_preprocessing`. It decides the
            values' range, the crop, and the default size. A run keeps it in `preprocessing.json`.
    """
    files = run_files.files_for(image_inputs, locals())
    if len(columns := as_names(input_columns)) != 1:
        raise ValueError(f"Name one column of images; got {columns}. For more, use `table`.")
    source = require_a_source(source)
    path = local_path(source, "The data") if isinstance(source, (str, os.PathLike)) else None
    if files.purpose == "training" and path is not None and path.is_dir():
        source, validation = split_folders(path)
        eval_source = validation if eval_source is None else eval_source

    reading = Reading(encoding, header, has_images=True)
    table = reading.stored(source, columns, [label_column], files.purpose != "prediction")
    if (task := known_task(task, files)) == "auto":
        task = infer_task(table.cells(label_column), is_a_table=False)
    if preprocessing is not None:
        steps = checked(preprocessing)
        files.get_or_create(PREPROCESSING, lambda: steps if size is None else for_size(steps, size))
    if PREPROCESSING in files.texts:
        images = ImageField(*columns, preprocessing=files.value(PREPROCESSING))
    else:
        shape = functools.partial(suitable_shape, table.sample, *columns, size=size)
        images = ImageField(*columns, shape=files.get_or_create(_SHAPE, shape))
    target = target_field(task, label_column, (".", None))
    return read_task(
        Task([images], target, reading=reading),
        table,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=batch_size,
        seed=seed,
        files=files,
    )
