"""Chooses between classification and regression, by the cells of the label column."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from stackwise.data.fields import CategoryField, Field, SetField, StandardizedField
from stackwise.data.fields.features.kinds import FEW, are_numbers, are_sets, infer_kind
from stackwise.data.readers.meanings import is_a_list, is_missing
from stackwise.data.readers.numbers import Marks
from stackwise.data.run_files import RunFiles

TaskName: TypeAlias = Literal["auto", "classification", "regression", "multilabel"]

_FILES: dict[str, TaskName] = {
    CategoryField.file_name: "classification",
    StandardizedField.file_name: "regression",
    SetField.file_name: "multilabel",
}


def task_of(files: RunFiles) -> TaskName | None:
    """Returns the task whose target field has saved its file in a run, if any has."""
    return next((task for name, task in _FILES.items() if name in files.texts), None)


def known_task(task: TaskName, files: RunFiles) -> TaskName:
    """Returns the task that was asked for, or else that of the run; it may still be 'auto'."""
    if task not in get_args(TaskName):
        raise ValueError(f"task must be one of {get_args(TaskName)}; got {task!r}.")
    own = task_of(files)
    if own is not None and task not in ("auto", own):
        raise ValueError(f"The run is one of {own}. For {task}, start a new run in another folder.")
    return own or task


def infer_task(cells: Sequence[Any], is_a_table: bool) -> TaskName:
    """Returns the task that suits a sample of the labels.

    Texts and images often have many classes with numbers for names, so there only many different
    fractions mean regression. In a table, so does any fraction, or many different whole numbers.
    """
    present = [cell for cell in cells if not is_missing(cell)]
    if any(map(is_a_list, present)):
        return "regression" if infer_kind("", present) == "vector" else "multilabel"
    texts = list({str(cell).strip() for cell in present})
    if not (texts and are_numbers(texts)):
        return "multilabel" if is_a_table and are_sets(texts) else "classification"
    n_fractions = sum(not _is_whole(text) for text in texts)
    if is_a_table:
        are_codes = infer_kind("", texts) == "category"
        is_regression = n_fractions > 0 or (len(texts) > FEW and not are_codes)
    else:
        is_regression = n_fractions > max(FEW, len(texts) / 2)
    return "regression" if is_regression else "classification"


def target_field(task: TaskName, column: str, marks: Marks) -> Field[Any]:
    """Returns the field for any task but 'auto'."""
    if task == "regression":
        return StandardizedField(column, decimal=marks[0], thousands=marks[1])
    return SetField(column) if task == "multilabel" else CategoryField(column)


def _is_whole(text: str) -> bool:
    whole, _, decimals = text.lstrip("+-").partition(".")
    return whole.isdigit() and not decimals.strip("0")
