"""A tiny chat model's folder, and templates in the styles of well-known models."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

QWEN = """\
{% if messages[0].role != 'system' %}
{{ '<|im_start|>system\\nBe kind.<|im_end|>' }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% set thoughts = '<think></think>' if loop.last and message.role == 'assistant' else '' %}
    {{- '<|im_start|>' + message.role + '\\n' + thoughts + message.content }}
    {%- for call in message.tool_calls %}{{ call | tojson }}{% endfor %}
    {{- '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
LLAMA3 = """\
{{- bos_token }}
{%- if tools is not none %}{{ raise_exception('No tools.') }}{% endif %}
{{- 'Year: ' + strftime_now('%Y') }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}
    {{- message['content'] | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}
{%- endif %}
"""
# It moves the system message to the last question.
MISTRAL = """\
{%- set ns = namespace(system='', turns=messages) %}
{%- if messages[0].role == 'system' %}
    {%- set ns.system = messages[0].content + '\\n\\n' %}
    {%- set ns.turns = messages[1:] %}
{%- endif %}
{{- bos_token }}
{%- for message in ns.turns %}
    {%- if (message.role == 'user') != (loop.index0 is even) %}
        {{- raise_exception('Roles must alternate.') }}
    {%- elif message.role == 'user' %}
        {{- '[INST] ' + (ns.system if loop.revindex <= 2 else '') + message.content + '[/INST]' }}
    {%- else %}
        {{- ' ' + message.content | trim + eos_token }}
    {%- endif %}
{%- endfor %}
"""
TAGGED = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == 'assistant' %}
{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}
{% else %}
{{ message.content }}<|im_end|>{% endif %}
{% endfor %}
{{ '<|im_start|>assistant\\n' if add_generation_prompt }}
"""
TEMPLATES = {"qwen": QWEN, "llama3": LLAMA3, "mistral": MISTRAL, "tagged": TAGGED}
_SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>"


def conversation(*texts, system=None):
    """Returns messages in which the user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def write_model(folder, template=TAGGED, context=128, seed=0):
    """Writes a random Llama of one block, whose tokenizer starts each text with `<s>`."""
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = "system user assistant Hello there, how are you?\n\n Fine. [INST]"
    tokenizer.train_from_iterator([text] * 2, 300, 1, False, _SPECIAL.split())
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    n_ids, rng = tokenizer.get_vocab_size(), np.random.default_rng(seed)
    config = {"model_type": "llama", "vocab_size": n_ids, "hidden_size": 16, "eos_token_id": 1}
    config |= {"intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    block = {f"{x}_layernorm": [16] for x in ("input", "post_attention")}
    block |= {f"self_attn.{x}_proj": [16, 16] for x in "qkvo"}
    block |= {f"mlp.{x}_proj": [16, 16] for x in ("gate", "up", "down")}
    sizes = {"model.embed_tokens": [n_ids, 16], "model.norm": [16], "lm_head": [n_ids, 16]}
    sizes |= {f"model.layers.0.{name}": size for name, size in block.items()}
    tensors = {
        f"{name}.weight": rng.normal(len(size) == 1, 0.4, size).astype(np.float32)
        for name, size in sizes.items()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def publish(monkeypatch, folder):
    """Lets every name on the Hub stand for `folder`, which is named as its commit is."""
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: str(folder))
