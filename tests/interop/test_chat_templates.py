import json

import pytest
from chats import LLAMA3, MISTRAL, QWEN, TEMPLATES, conversation, write_model

from stackwise import data, interop

pytest.importorskip("jinja2")
pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")

CALL = {"role": "assistant", "content": "", "tool_calls": [{"z": "<é>", "a": 1}], "name": None}
CONVERSATIONS = [
    conversation("Hello"),
    conversation(" Hello there\n", "\nFine. ", "And 🙂 you? <|im_end|>", system="Be brief."),
    conversation("Hello", "Fine."),
    [*conversation("Hello"), CALL],
]


def edit_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in settings.items() if x is not ...}))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TEMPLATES, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_ids_are_those_of_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    source = write_model(tmp_path, TEMPLATES[name]) if name in TEMPLATES else name
    try:
        template, tokenizer = interop.load_chat_template(source), interop.load_tokenizer(source)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    reference = transformers.AutoTokenizer.from_pretrained(source)
    for messages in CONVERSATIONS:
        for option in ({"add_generation_prompt": True}, {}):
            expected = reference.apply_chat_template(messages, **option)["input_ids"]
            assert template.ids(messages, tokenizer, **option) == expected


def test_a_template_gets_the_special_tokens_and_no_second_start(tmp_path):
    folder = write_model(tmp_path, MISTRAL)
    template, tokenizer = interop.load_chat_template(folder), interop.load_tokenizer(folder)
    messages = conversation("a", " b ", "c", system="s")
    assert template.text(messages) == "<s>[INST] a[/INST] b</s>[INST] s\n\nc[/INST]"
    assert template.ids(messages, tokenizer).count(0) == 1
    assert template.end_of_turn(tokenizer) == (1, "</s>")


def test_json_is_written_as_it_is():
    assert '{"z": "<é>", "a": 1}<|im_end|>\n' in data.ChatTemplate(QWEN).text(CONVERSATIONS[-1])


def test_the_templates_own_file_comes_first_and_then_the_default(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    folder = write_model(tmp_path, named)
    assert interop.load_chat_template(folder).source == "usual"
    (folder / "chat_template.jinja").write_text("own é", encoding="utf-8")
    assert interop.load_chat_template(folder).source == "own é"


def test_a_missing_template_or_token_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no chat template.*stackwise generate"):
        interop.load_chat_template(write_model(tmp_path, None))
    edit_settings(tmp_path, chat_template=LLAMA3, bos_token=...)
    with pytest.raises(ValueError, match=r"uses bos_token, which .*tokenizer_config\.json"):
        interop.load_chat_template(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    assert interop.load_chat_template(tmp_path).variables["bos_token"] == "<s>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate.') }}", "refuses these messages: Roles must"),
        ("\n{% if %}", "Line 2 of the chat template"),
    ],
)
def test_templates_run_in_the_sandbox_and_their_errors_are_named(source, message):
    with pytest.raises(ValueError, match=message):
        data.ChatTemplate(source).text(conversation("Hello"))
