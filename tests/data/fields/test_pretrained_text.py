import pytest
from data.helpers import take
from numpy.testing import assert_equal

from stackwise import data
from stackwise.data.run_files import RunFiles

tokenizers = pytest.importorskip("tokenizers")


@pytest.fixture
def tokenizer():
    """Like RoBERTa's, it starts a text with 0 and pads with 1."""
    ids = {"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3, "b": 4}
    result = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<pad>"))
    result.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    result.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return result


def encoded(tokenizer, rows, **options):
    """Returns what a reopened run, which is given no tokenizer, makes of the rows."""
    training = [{"text": "a " * (i % 2), "label": i % 2} for i in range(20)]
    inputs = data.text_classification_inputs(training, tokenizer=tokenizer, pad_id=1)
    with RunFiles(dict(inputs.files.texts), "prediction").in_use():
        return data.text_classification_inputs(rows, **options).eval_stream(1)[0][0]


def test_a_cut_text_keeps_its_special_tokens(tokenizer):
    with pytest.warns(UserWarning, match="cut at length=4"):
        assert_equal(encoded(tokenizer, ["a b a", ""], length=4), [[0, 3, 4, 2], [0, 2, 1, 1]])


def test_two_columns_are_a_pair(tokenizer):
    options = {"input_columns": ["x", "y"], "token_types": True, "length": 6}
    expected = [[[0, 3, 2, 4, 2, 1], [0, 0, 0, 1, 1, 0]]]
    assert_equal(encoded(tokenizer, {"x": "a", "y": "b"}, **options), expected)


def test_each_pass_has_every_text_with_others_of_its_length(tokenizer):
    lengths = [*range(12), *range(15, 19), 23, 24, 25, 90]
    rows = [("a " * n, n % 2) for n in lengths]
    inputs = data.text_classification_inputs(
        rows, eval_source=rows, tokenizer=tokenizer, pad_id=1, batch_size=4
    )
    batches = [ids for ids, _, _ in take(inputs.train_stream(1), 5)]
    assert sorted(ids.shape[1] for ids in batches) == [16, 16, 16, 24, 96]
    assert sorted(n for ids in batches for n in (ids == 3).sum(axis=1)) == lengths
