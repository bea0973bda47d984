from pathlib import Path

import pytest

from stackwise.data.readers.images import image_rows, is_image_source, split_folders
from stackwise.data.readers.rows import Row


def filled(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir() if name.endswith("/") else (folder / name).touch()
    return folder


def cells(path, label_column="label"):
    return [tuple(row.cells.values()) for row in image_rows(path, "image", label_column)]


def test_classes_are_the_first_folders_and_system_files_are_skipped(tmp_path):
    litter = ".DS_Store", "dog/._a.png", "dog/Thumbs.db", "__MACOSX/dog/a.png", ".git/a.png"
    filled(tmp_path, "dog/b.JPG", "dog/a.png", "cat/2020/z.webp", *litter)
    assert cells(tmp_path) == [
        ("cat/2020/z.webp", "cat"),
        ("dog/a.png", "dog"),
        ("dog/b.JPG", "dog"),
    ]
    row = next(image_rows(tmp_path, "image", "label"))
    assert Path(row.folder, row.cells["image"]) == Path(row.place) == tmp_path / "cat/2020/z.webp"


def test_without_labels_any_folder_or_one_image_will_do(tmp_path):
    filled(tmp_path, "a.png", "test/b.png", "train/c.png")
    assert cells(tmp_path, None) == [("a.png",), ("test/b.png",), ("train/c.png",)]
    expected = Row(str(tmp_path / "a.png"), {"x": "a.png"}, str(tmp_path))
    assert list(image_rows(tmp_path / "a.png", "x", None)) == [expected]


def test_one_warning_names_what_is_left_out(tmp_path):
    filled(tmp_path, "cat/a.png", "cat/notes.txt", "labels.csv", "dog/")
    with pytest.warns(UserWarning, match=r"3 .*'cat/notes.txt', 'labels.csv', 'dog/'") as warned:
        assert cells(tmp_path) == [("cat/a.png", "cat")]
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/a.png", "b.png"], "b.png is in no class's folder"),
        (["cat/a.txt"], "holds no images"),
        (
            ["train/cat/a.png", "test/cat/a.png"],
            "holds the splits 'test', 'train', and not classes",
        ),
    ],
)
def test_a_folder_that_is_not_one_of_classes_is_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        cells(filled(tmp_path, *names))


def test_links_are_followed_but_not_in_circles(tmp_path):
    filled(tmp_path, "elsewhere/a.png", "data/")
    (tmp_path / "data/cat").symlink_to(tmp_path / "elsewhere")
    assert cells(tmp_path / "data") == [("cat/a.png", "cat")]
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    with pytest.raises(ValueError, match="back is a link"):
        cells(tmp_path / "data")


def test_image_sources(tmp_path):
    filled(tmp_path, "images/cat/a.png", "parts/a.parquet", "a.csv")
    names = "images", "images/cat/a.png", "parts", "a.csv"
    assert [is_image_source(tmp_path / x) for x in names] == [True, True, False, False]


@pytest.mark.parametrize(
    ("names", "training", "validation"),
    [
        ("train val test", "train", "val"),
        ("Training Validation", "Training", "Validation"),
        ("train test", "train", None),
        ("train", "train", None),
        ("bus car train", "", None),
    ],
)
def test_split_folders(tmp_path, names, training, validation):
    filled(tmp_path, *(f"{name}/" for name in names.split()))
    assert split_folders(tmp_path) == (tmp_path / training, validation and tmp_path / validation)


def test_unclear_splits_are_named(tmp_path):
    with pytest.warns(UserWarning, match="'extra' is not read"):
        split_folders(filled(tmp_path, "train/", "val/", "extra/"))
    with pytest.raises(ValueError, match="at most one to validate on"):
        split_folders(filled(tmp_path, "valid/"))
