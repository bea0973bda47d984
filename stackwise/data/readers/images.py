"""Folders of images, with a subfolder for each class."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePath

from stackwise.data.readers.parquet import is_parquet
from stackwise.data.readers.rows import Row, abridged

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
_SYSTEM_NAMES = {"__macosx", "desktop.ini", "thumbs.db"}
_TRAINING_NAMES = {"train", "training"}
_VALIDATION_NAMES = {"val", "valid", "validation"}
_TEST_NAMES = {"test", "testing"}


def has_image_suffix(path: str | os.PathLike[str]) -> bool:
    """Tells whether a path is named as an image."""
    return os.fspath(path).lower().endswith(IMAGE_SUFFIXES)


def is_image_source(path: Path) -> bool:
    """Tells whether a path is for `image_rows`: an image, or a folder that is not Parquet's."""
    return not is_parquet(path) if path.is_dir() else has_image_suffix(path)


def image_rows(path: Path, image_column: str, label_column: str | None) -> Iterator[Row]:
    """Yields a row for each image at any depth of a folder, in the order of their names.

    Hidden files and those of file managers are left out. One warning names any other file that is
    no image, and any class without images.

    Args:
        path: A folder; without labels, it may also be one image.
        image_column: Gets the image's path, relative to the row's `folder`.
        label_column: Gets the name of the subfolder of `path` that the image is in.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give the path of a folder of images.")
    if label_column is not None and (splits := _splits_in(path)):
        raise ValueError(
            f"{path} holds the splits {abridged([x.name for x in splits])}, and not classes. Give "
            f"one of them, such as {splits[-1]}."
        )
    folder = path if path.is_dir() else path.parent
    names = _image_names(path, label_column is not None) if path.is_dir() else [PurePath(path.name)]
    for name in names:
        cells = {image_column: name.as_posix()}
        if label_column is not None:
            if len(name.parts) == 1:
                raise ValueError(
                    f"{folder / name} is in no class's folder, so it has no label. Give a folder "
                    "with a subfolder for each class, and move every image into one of those."
                )
            cells[label_column] = name.parts[0]
        yield Row(str(folder / name), cells, str(folder))


def split_folders(path: Path) -> tuple[Path, Path | None]:
    """Returns the folder to train on, and the one to validate on if there is any.

    Those are the subfolders `train`, and `val`, `valid` or `validation`, if `path` holds splits in
    place of classes. `test` is never chosen, so that it has no say in when training stops.
    """
    splits = _splits_in(path)
    if not splits:
        return path, None
    training, validation = _named(splits, _TRAINING_NAMES), _named(splits, _VALIDATION_NAMES)
    if len(training) != 1 or len(validation) > 1:
        raise ValueError(
            f"{path} holds the splits {abridged([x.name for x in splits])}. Keep one to train on, "
            "named 'train', and at most one to validate on."
        )
    if others := [x.name for x in _subfolders(path) if x not in splits]:
        warnings.warn(
            f"{path} holds splits, so {abridged(others)} is not read. To train on it, move its "
            f"images into {training[0]}.",
            stacklevel=2,
        )
    return training[0], validation[0] if validation else None


def _splits_in(path: Path) -> list[Path]:
    """Returns the subfolders that are splits. A `train` beside `bus` and `car` is a class."""
    folders = _subfolders(path) if path.is_dir() else []
    splits = _named(folders, _TRAINING_NAMES | _VALIDATION_NAMES | _TEST_NAMES)
    return splits if len(splits) > 1 or splits == folders else []


def _named(folders: list[Path], names: set[str]) -> list[Path]:
    return [x for x in folders if x.name.lower() in names]


def _image_names(folder: Path, has_classes: bool) -> Iterator[PurePath]:
    """Yields the paths of the images, relative to the folder."""
    unread, with_images = [], set()
    for file in _files(folder, frozenset()):
        name = file.relative_to(folder)
        if has_image_suffix(name):
            with_images.add(name.parts[0])
            yield name
        else:
            unread.append(name.as_posix())
    if not with_images:
        raise ValueError(
            f"{folder} holds no images, which are files named {', '.join(IMAGE_SUFFIXES)}. Give "
            "another folder, or the path of a table."
        )
    if has_classes:
        unread += [f"{x.name}/" for x in _subfolders(folder) if x.name not in with_images]
    if unread:
        warnings.warn(
            f"{folder}: left out {len(unread)} file(s) or folder(s) with no image's name: "
            f"{abridged(unread)}. To use an image, give it the suffix of its format.",
            stacklevel=2,
        )


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yields the files at any depth, also through links."""
    if (real := folder.resolve()) in ancestors:
        raise ValueError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry, ancestors | {real})
        else:
            yield entry


def _subfolders(folder: Path) -> list[Path]:
    return [x for x in _entries(folder) if x.is_dir()]


def _entries(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir(), key=lambda x: x.name)
    return [x for x in entries if x.name[0] != "." and x.name.lower() not in _SYSTEM_NAMES]
