import gzip
import io
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import data
from stackwise.data.streams.orders import permutation

ROWS = [("Fine, really.", "pos"), ('So "dull"\nü', "neg"), ("Good", "pos")]
CSV = 'text,label\n"Fine, really.",pos\n"So ""dull""\nü",neg\nGood,pos\n'
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 4, 5), np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 3


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def with_delimiter(delimiter):
    return (
        CSV.replace("t,l", f"t{delimiter}l")
        .replace(",pos", f"{delimiter}pos")
        .replace(",neg", f"{delimiter}neg")
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", with_delimiter(";")),
        ("a.tsv", with_delimiter("\t")),
        ("a.csv", "\n" + CSV.replace("pos\n", "pos,\n\n,\n  \n")),
        ("a.csv", CSV.replace("text,label", " TEXT , Label")),
        ("A.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", "\n\n".join(json.dumps({"Label": y, "text": x, "id": 1}) for x, y in ROWS)),
    ],
    ids=["clean", "windows", "utf-16", "semicolons", "tabs", "blanks", "case", "gzip", "jsonl"],
)
def test_tables_read_alike_however_they_were_saved(name, content, tmp_path):
    assert list(data.read_table(written(tmp_path, name, content), ["text", "label"])) == ROWS


def test_a_title_is_passed_over_aloud(tmp_path):
    with pytest.warns(UserWarning, match="a.csv:3: this is the header"):
        rows = data.read_table(
            written(tmp_path, "a.csv", 'My "text, 2020\n\n' + CSV), ["text", "label"]
        )
    assert list(rows) == ROWS


@pytest.mark.parametrize("texts", [['"Wow" I said', "b"], ['"open', 'close"']])
def test_bare_quotes_in_a_tsv_swallow_no_row(texts, tmp_path):
    path = written(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{x}\t1\n" for x in texts))
    assert list(data.read_table(path, "text")) == [(x,) for x in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Bad, so bad,neg\n", "a.csv:6: the row has 3 cell"),
        ("a.csv", CSV + "Total\n", "a.csv:6: the row has 1 cell"),
        ("a.csv", CSV + '"Open,neg\nx,pos\n', "a.csv:6: the row's quotes"),
        ("a.csv", CSV + CSV, "a.csv:6: the header comes again"),
        ("a.csv", CSV + "Hm,\n", "a.csv:6: the label is empty"),
        ("a.csv", CSV.encode("cp1252"), "a.csv:4: the file is not UTF-8"),
        (
            "a.csv",
            "review,stars\nx,1\n",
            "a.csv:1: there is no column 'text' among 'review', 'stars'",
        ),
        ("a.csv", "Text,TEXT,label\nx,y,1\n", "more than one column 'text'"),
        ("a.csv", "text,label\n", "a.csv has no rows"),
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", "text,label\n,a\n,b\n", "All the texts in"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "a.csv.gz is damaged"),
        (
            "a.jsonl",
            '{"text": "x", "label": 1}\n{"text": "y"}',
            "a.jsonl:2: there is no column 'label'",
        ),
        ("a.jsonl", '{"text": null, "label": 1}', "a.jsonl:1: 'text' holds no text"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text', "a.jsonl:2: the line is not JSON"),
    ],
    ids=range(15),
)
def test_what_is_unclear_is_refused_with_its_line(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.text_classification_inputs(written(tmp_path, name, content))


def whole(inputs):
    return [np.concatenate(parts) for parts in zip(*inputs.eval_stream(1), strict=True)]


def test_labels_are_named_in_order_whatever_their_spelling(tmp_path):
    def names_and_ids(labels):
        examples = [([0.0], label) for label in labels]
        inputs = data.array_inputs(examples, eval_source=examples)
        return inputs.label_names, whole(inputs)[1].tolist()

    assert names_and_ids(["pos", "Neg", " POS", "pos"]) == (["Neg", "pos"], [1, 0, 1, 1])
    assert names_and_ids(["10", 2, "2.0", -1]) == (["-1", "2", "10"], [2, 1, 1, 0])
    with pytest.warns(UserWarning, match="example 2: the labels 'a.' and 'a' count as two"):
        names_and_ids(["a", "b", "a."])
    with pytest.raises(ValueError, match="regression=True"):
        names_and_ids(np.linspace(0, 1, 50))


def test_numbers_in_a_table(tmp_path):
    path = written(tmp_path, "a.csv", "a;price;b\n1,5;3;2\n\N{MINUS SIGN}1,25;4,5;1e2\n")
    options = {"label_column": "price", "eval_source": path, "regression": True}
    with pytest.raises(ValueError, match=r"a.csv:2: 'a' holds '1,5'.*decimal=','"):
        data.array_inputs(path, **options)
    x, y, _ = whole(data.array_inputs(path, decimal=",", **options))
    assert (x.tolist(), y.tolist()) == ([[1.5, 2], [-1.25, 100]], [[3], [4.5]])


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["idx", "idx.gz", "npy", "npy.gz", "npz", "npz.gz"])
def test_array_files_give_their_own_test_set(kind, tmp_path):
    parts = {
        "train-images": IMAGES[:7],
        "train-labels": LABELS[:7],
        "t10k-images": np.asfortranarray(IMAGES[7:]),
        "t10k-labels": LABELS[7:],
    }
    np.savez_compressed(archive := io.BytesIO(), **parts)
    files = {
        "idx": {f"{name}-idx{x.ndim}-ubyte": idx(x) for name, x in parts.items()},
        "npy": {f"{name}.npy": npy(x) for name, x in parts.items()},
        "npz": {"all.npz": archive.getvalue()},
    }[kind[:3]]
    for name, content in files.items():
        written(tmp_path, name + kind[3:], gzip.compress(content) if kind[3:] else content)
    inputs = data.array_inputs(tmp_path, batch_size=2)
    x, y, _ = whole(inputs)
    assert_allclose(x[..., 0] * 255, IMAGES[7:], atol=1e-4)
    assert_array_equal(y, LABELS[7:])
    seen = np.concatenate([x for x, _, _ in itertools.islice(inputs.train_stream(1), 7)])
    assert sorted(np.rint(seen[:, 0, 0, 0] * 255)) == sorted(2 * IMAGES[:7, 0, 0].tolist())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"x.npy": npy(IMAGES)[:-1], "y.npy": npy(LABELS)},
            "x.npy cannot be read.* 200 bytes, not 199",
        ),
        ({"x.npy": npy(np.array([{}])), "y.npy": npy(LABELS)}, "Python objects"),
        ({"x.npy": npy(IMAGES), "y.npy": npy(LABELS[1:])}, "a row per example"),
        ({"a.npy": npy(IMAGES), "b.npy": npy(LABELS)}, "cannot tell which array is 'x'"),
        ({"x.npy": npy([[1.0], [np.nan]]), "y.npy": npy([0, 1])}, "row 1: 'inputs'"),
    ],
    ids=range(5),
)
def test_unusable_arrays_are_refused(files, message, tmp_path):
    for name, content in files.items():
        written(tmp_path, name, content)
    with pytest.raises(ValueError, match=message):
        data.array_inputs(tmp_path)


@pytest.mark.parametrize("n", [50, 70_001])
def test_orders_hold_each_example_once_and_are_unrelated(n):
    first, second = (np.array(list(permutation(n, seed))) for seed in (0, 1))
    assert_array_equal(np.sort(first), range(n))
    assert (
        np.abs(np.corrcoef([range(n), first, second, np.roll(first, 1)]) - np.eye(4)).max()
        < 4 / n**0.5
    )
    training, held_out = data.split(range(n), 0.2)
    assert (sorted([*training, *held_out]), len(held_out)) == (list(range(n)), round(n / 5))


def test_an_iterable_repeats_as_arrays():
    stream = data.FromIterable([{"x": [1], "y": 2}, {"y": 4, "x": [3]}], ["x", "y"])()
    assert [(x.tolist(), int(y)) for x, y in itertools.islice(stream, 3)] == [
        ([1], 2),
        ([3], 4),
        ([1], 2),
    ]
    assert len(list(data.FromIterable(iter([(1,), (2,)]))())) == 2


@pytest.mark.slow
def test_a_pytorch_loader_gives_arrays_unless_its_axes_are_unclear():
    loader = pytest.importorskip("torch.utils.data").DataLoader
    x, y = next(data.FromIterable(loader([({"a": np.ones(3)}, 1)] * 2, 2))())
    assert (type(x["a"]), x["a"].shape, y.tolist()) == (np.ndarray, (2, 3), [1, 1])
    with pytest.raises(ValueError, match="batch axis is unclear"):
        next(data.FromIterable(loader([([1.0, 2.0], 1)] * 2, 2))())


def test_a_folder_of_texts_is_one_text(tmp_path):
    (tmp_path / "in" / "b").mkdir(parents=True)
    for name, content in {
        "a.txt": b"one",
        "b/c.gz": gzip.compress(b"two\r\n"),
        ".hidden": b"\0",
    }.items():
        written(tmp_path / "in", name, content)
    inputs = data.text_inputs(tmp_path / "in", length=4, batch_size=1, held_out=0.5)
    assert [
        bytes(next(iter(x(1)))[0][0].tolist()) for x in (inputs.train_stream, inputs.eval_stream)
    ] == [b"one\n", b"two\n"]


def test_a_trained_tokenizer_gives_any_text_back_and_sees_no_held_out_text(tmp_path):
    pytest.importorskip("tokenizers")
    path = written(tmp_path, "a.txt", "the cat sat. " * 9000 + "zebra " * 2000)
    inputs = data.text_inputs(path, vocab_size=300, length=5, next_token=True)
    encode = inputs.tokenizer.encode
    assert (len(encode(" the cat sat").ids), len(encode("zebra").ids)) == (3, 5)
    assert inputs.tokenizer.decode(ids := encode("日本 <pad>\n").ids) == "日本 <pad>\n"
    assert 0 not in ids
    x, y, _ = next(inputs.train_stream(1))
    assert_array_equal(x[:, 1:], y[:, :-1])


@pytest.mark.slow
@pytest.mark.parametrize("read", [data.text_inputs, data.array_inputs])
def test_memory_does_not_grow_with_the_file(read, tmp_path, monkeypatch):
    def peak(n_rows):
        path = written(tmp_path, "a.csv", "x,label\n" + "0.125,a\n0.25,b\n" * (n_rows // 2))
        tracemalloc.start()
        next(read(path).train_stream(1))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    monkeypatch.setattr("stackwise.data.streams.orders._LONGEST_LISTED_ORDER", 100)
    assert peak(50_000)[0] < peak(5_000)[0] + 100_000
