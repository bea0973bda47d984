import io
import json
from pathlib import Path

import pytest
from chats import conversation, publish, write_model

from stackwise.checkpoints.record import read_record

CONFIG = str(Path(__file__).parents[2] / "configs" / "finetune_chat.gin")


@pytest.mark.slow
def test_a_model_is_tuned_evaluated_and_talked_with(stackwise, monkeypatch):
    publish(monkeypatch, folder := write_model(Path("hub", "a" * 40).absolute()))
    rows = [{"messages": conversation(x, "Fine.")} for x in "abcdefghijklmnopqrst"]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    quicker = "--gin", "warmup_cosine.max_value=0.03", "--gin", "with_lora.selector='*'"
    quicker += "--gin", "n_steps.at_least=60", "--output-dir", "run"
    assert stackwise("train", CONFIG, "--data", "chats.jsonl", *quicker)[::2] == (0, "")
    assert read_record(Path("run/model.safetensors")).base.models[0]["revision"] == "a" * 40
    status, output, _ = stackwise("eval", "run")
    assert (status, output.split()[-2:]) == (0, ["eval/accuracy", "1.0000"])
    assert "use `stackwise chat`" in stackwise("predict", "run", "--data", "chats.jsonl")[2]

    (folder / "chat_template.jinja").write_text("Not the run's.")
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\n"))
    assert stackwise("chat", "run", "--temperature", "0") == (0, "Fine.\n", "")
    assert "`stackwise chat run`" in stackwise("generate", "run", "--max-tokens", "0")[2]


def test_each_line_is_a_message_at_a_terminal_too(stackwise, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def answer_stream(chat, text):
        if text == "long":
            raise ValueError("Too long.")
        yield from [chat.messages[0]["content"], "\x1b", text]
        if text == "stop":
            raise KeyboardInterrupt

    write_model("model")
    monkeypatch.setattr("stackwise.decoding.chat.Chat.answer_stream", answer_stream)
    command = "chat", "model", "--system", "S"
    monkeypatch.setattr("sys.stdin", io.StringIO("a\r\n\nb"))
    assert stackwise(*command) == (0, "S\\x1ba\nS\\x1bb\n", "")
    assert stackwise(*command, "--prompt", "c") == (0, "S\\x1bc\n", "")
    monkeypatch.setattr("sys.stdin", Terminal("stop\nlong\nb\n"))
    status, output, errors = stackwise(*command)
    assert (status, output) == (0, "> S\\x1bstop\n> \n> S\\x1bb\n> \n")
    assert errors.endswith("error: Too long.\n")


def test_only_a_chat_model_chats_and_is_said_to(stackwise):
    write_model("model")
    write_model("base", template=None)
    assert "`stackwise chat model`" in stackwise("generate", "model", "--max-tokens", "0")[2]
    assert stackwise("generate", "base", "--max-tokens", "0")[::2] == (0, "")
    status, _, errors = stackwise("chat", "base")
    assert (status, errors.partition(",")[0]) == (1, "error: base has no chat template")
    assert "Leave out the checkpoint" in stackwise("chat", "model", "--checkpoint", "last")[2]
