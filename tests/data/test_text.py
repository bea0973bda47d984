import itertools

import numpy as np
import pytest
from data.helpers import written
from numpy.testing import assert_array_equal

from stackwise import data

TEXT = "".join(f"zeile {i} ü\n" for i in range(400))


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


def test_training_never_sees_the_held_out_end_which_evaluation_covers(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(bytes(range(20, 120)))
    inputs = data.text_inputs(path, length=4, batch_size=2, held_out=0.2)
    trained = np.concatenate([ids for ids, _, _ in itertools.islice(inputs.train_stream(1), 500)])
    evaluated = np.concatenate([ids for ids, _, _ in inputs.eval_stream(1)])
    assert set(trained.ravel()) == set(range(20, 100))
    assert set(evaluated.ravel()) == set(range(100, 120))
    assert (np.diff(trained) == 1).all()


def test_pairs_continue_each_other(text_file):
    first, second = next(data.text_pair_inputs(text_file, length=16).train_stream(1))
    assert first.shape == second.shape == (32, 16)
    assert all(bytes([*a, *b]) in TEXT.encode() for a, b in zip(first, second, strict=True))


def test_a_pass_has_each_target_once_and_none_that_is_held_out(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(bytes(range(20, 120)))
    options = {"length": 4, "batch_size": 2, "held_out": 0.2, "next_token": True}
    stream = data.text_inputs(path, in_passes=True, **options).train_stream(1)
    targets = np.concatenate([targets for _, targets, _ in itertools.islice(stream, 19 * 20)])
    passes = targets.reshape(-1, 19 * 4)  # 79 targets fill 19 windows.
    assert (np.diff(np.sort(passes)) == 1).all()
    assert set(passes.ravel()) == set(range(21, 100))
    assert len(np.unique(passes, axis=0)) == len(passes)


@pytest.mark.parametrize("in_passes", [False, True])
def test_the_training_stream_can_go_on_from_its_state(text_file, in_passes):
    inputs = (data.text_inputs(text_file, in_passes=in_passes) for _ in range(2))
    stream, other = (each.train_stream(1) for each in inputs)
    assert not np.array_equal(next(stream)[0], next(other)[0])
    next(stream)
    other.set_state(stream.get_state())
    assert_array_equal(next(other)[0], next(stream)[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(text_file, encoding, newline, recwarn):
    expected = data.text_inputs(text_file).eval_stream(1)
    text_file.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    for given in (None, encoding):
        assert_array_equal(data.text_inputs(text_file, encoding=given).eval_stream(1), expected)
    assert len(recwarn) == (encoding != "utf-8-sig")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"fine\n\x81", r"text.txt:2: the file is not UTF-8 text \(byte 0x81"),
        (b"abc" * 999 + b"\0", "text.txt:1: the file holds zero bytes"),
        (b"", "has 0 bytes.* takes 640"),
        (b"x" * 600, "has 600 bytes"),
    ],
    ids=["unknown encoding", "zero byte", "empty", "short"],
)
def test_unusable_text_is_refused_with_the_reason(text_file, content, reason):
    text_file.write_bytes(content)
    with pytest.raises(ValueError, match=reason):
        data.text_inputs(text_file)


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


@pytest.mark.parametrize("read", [data.text_inputs, data.text_pair_inputs])
def test_a_table_is_named_as_no_running_text(tmp_path, read):
    for path in (written(tmp_path, "pairs.CSV", "one,two\n" * 200), tmp_path):
        with pytest.warns(UserWarning, match="looks like a table.* as running text"):
            read(path)
    written(tmp_path, "notes.txt", "A folder may hold both.")
    read(tmp_path)
