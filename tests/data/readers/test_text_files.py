import gzip

from data.helpers import written

from stackwise import data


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
