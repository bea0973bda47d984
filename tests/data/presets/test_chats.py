import itertools
import json

import numpy as np
import pytest
from chats import MISTRAL, QWEN, TAGGED, TEMPLATES, conversation, write_model
from numpy.testing import assert_equal

from stackwise import data, interop

TALK = conversation(
    "Fine.", "Fine.", "Hello there", "how é\nare you?", "unanswered", system="Hello"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return interop.load_tokenizer(write_model(tmp_path_factory.mktemp("model")))


def inputs_of(source, tokenizer, template=TAGGED, **options):
    template = data.ChatTemplate(template, {"bos_token": "<s>", "eos_token": "</s>"})
    return data.chat_inputs(source, tokenizer=tokenizer, template=template, seed=0, **options)


def only_row(messages, tokenizer, template):
    rows = [{"messages": messages}]
    (batch,) = inputs_of(rows, tokenizer, template, eval_source=rows).eval_stream(1)
    return [array[0] for array in batch]


def learnt_texts(tokenizer, targets, weights):
    runs = itertools.groupby(zip(targets, weights, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([x for x, _ in run], False) for weight, run in runs if weight]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen", "{}<|im_end|>"),
        ("tagged", "{}<|im_end|>"),
        ("llama3", "{}<|eot_id|>"),
        ("mistral", " {}</s>"),
    ],
)
def test_only_the_answers_and_their_ends_have_weights(name, form, tokenizer):
    ids, targets, weights = only_row(TALK, tokenizer, TEMPLATES[name])
    expected = [form.format(x) for x in ("Fine.", "how é\nare you?")]
    assert learnt_texts(tokenizer, targets, weights) == expected
    n = np.flatnonzero(weights)[-1]
    assert_equal(ids[1 : n + 1], targets[:n])
    assert weights.dtype == np.float32


def test_all_that_follows_the_generation_prompt_is_learnt(tokenizer):
    call = {"role": "assistant", "content": "", "tool_calls": [{"a": 1}]}
    _, *rest = only_row([*conversation("Hello"), call], tokenizer, QWEN)
    assert learnt_texts(tokenizer, *rest) == ['<think></think>{"a": 1}<|im_end|>']


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")
def test_the_weights_are_the_mask_of_transformers(tokenizer, tmp_path):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(
        write_model(tmp_path)
    )
    expected = reference.apply_chat_template(TALK[:-1], return_assistant_tokens_mask=True)
    _, targets, weights = only_row(TALK[:-1], tokenizer, TAGGED)
    n = len(expected["input_ids"]) - 1
    assert_equal(
        [targets[:n], weights[:n]], [expected[x][1:] for x in ("input_ids", "assistant_masks")]
    )


def test_batches_are_bucketed_and_cut_conversations_are_counted(tokenizer):
    talks = [conversation(str(i), "y" * n) for i, n in enumerate([1, 1, 40, 90])]
    rows = [{"messages": x} for x in [*talks, conversation("x" * 90, "y")]]
    with pytest.warns(UserWarning, match="2 of 6 .* cut at length=64 .* 1 of those are left out"):
        inputs = inputs_of(rows, tokenizer, eval_source=rows[:1], length=64, batch_size=2)
    batches = list(itertools.islice(inputs.train_stream(1), 2))
    assert sorted(ids.shape for ids, _, _ in batches) == [(2, 16), (2, 64)]
    assert all(weights.any(axis=1).all() for _, _, weights in batches)
    with pytest.warns(UserWarning, match="cut"):
        inputs = inputs_of(rows, tokenizer, length=2)
    with pytest.raises(ValueError, match="cut before their first answer"):
        inputs.train_stream(1)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("Hello", "Expected a list of messages"),
        ([], "Expected a list of messages"),
        ([{"from": "human", "value": "a"}], "Message 1 has no text as its 'role'"),
        (conversation("a", None), "Message 2 has no text as its 'content'"),
        (conversation("a", "\ud83d"), "which is no character"),
        (conversation("a"), "needs a message from 'assistant'"),
        ([*conversation("a", "b"), {"role": "Assistant", "content": "c"}], "role 'Assistant'"),
        (conversation("a") + conversation("a", "b"), "Roles must alternate"),
    ],
)
def test_a_bad_row_is_named(messages, problem, tokenizer, tmp_path):
    lines = [json.dumps({"messages": x}) for x in (conversation("a", "b"), messages)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=rf"chats\.jsonl:2: .*{problem}"):
        inputs_of(path, tokenizer, MISTRAL)


def test_tools_are_refused_unless_there_are_none(tokenizer):
    rows = [{"messages": TALK, "tools": x} for x in (None, [], [{"name": "add"}])]
    with pytest.raises(ValueError, match="example 2: Its 'tools' would not reach the model"):
        inputs_of(rows, tokenizer)


def test_other_sources_give_the_same_batches(tokenizer, tmp_path):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [{"messages": conversation(str(i), "Fine.")} for i in range(20)]
    (frame := pandas.DataFrame(rows)).to_parquet(tmp_path / "a.parquet")
    frame.map(json.dumps).to_csv(tmp_path / "a.csv", index=False)
    expected = next(inputs_of(rows, tokenizer).train_stream(1))
    for source in (
        tmp_path / "a.parquet",
        tmp_path / "a.csv",
        pandas.read_parquet(tmp_path / "a.parquet"),
    ):
        assert_equal(next(inputs_of(source, tokenizer).train_stream(1)), expected)


def test_a_template_that_never_ends_a_turn_or_none_at_all_is_refused(tokenizer):
    with pytest.raises(ValueError, match="could not learn to stop"):
        inputs_of([], tokenizer, "{% for x in messages %}{{ x.content }}\n{% endfor %}")
    with pytest.raises(ValueError, match="needs the model's `tokenizer` and `template`"):
        data.chat_inputs([])
