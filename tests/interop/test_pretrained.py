"""Compares with transformers: live if it is installed, and always through one recorded model."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_trees_close, leaves
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from stackwise import interop, optimizers
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError
from stackwise.cli import main
from stackwise.distributed import to_host
from stackwise.interop.families import FAMILIES
from stackwise.supervised import Loop, TrainTask, decoding

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers"
IDS = np.random.default_rng(0).integers(0, 16, (2, 9), np.int32)
LLAMA = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": ("gpt2", {"vocab_size": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}),
    "llama": ("llama", LLAMA),
    "tied": (
        "llama",
        LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": (
        "llama",
        LLAMA
        | {"head_dim": 8, "rope_theta": 100.0}
        | {
            "rope_scaling": {
                "rope_type": "llama3",
                "original_max_position_embeddings": 24,
                **STRETCH,
            }
        },
    ),
    "linear": ("llama", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 20}),
    "qwen2": ("qwen2", LLAMA),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 8, "attention_bias": True}),
}

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_weights_may_stay_narrow(name):
    folder = next(path for path in RECORDED.iterdir() if name in path.name and path.is_dir())
    wide = interop.from_pretrained(folder)
    quantized = interop.from_pretrained(folder, quantize="int8")
    assert_trees_close(quantized.weights, tl.with_quantized(wide).weights, rtol=1e-6)
    assert_allclose(quantized(IDS), tl.with_quantized(wide)(IDS), atol=1e-4)
    with pytest.raises(ValueError, match="replaced or quantized"):
        interop.save_pretrained(quantized, "unused")

    narrow = interop.from_pretrained(folder, dtype="bfloat16")
    assert {w.dtype.name for w in leaves(narrow.weights) if w.ndim == 2} == {"bfloat16"}
    wide.weights = jax.tree.map(lambda w: w.astype(np.float32), narrow.weights)
    assert_allclose(narrow(IDS), wide(IDS), atol=1e-4)
    with pytest.raises(ValueError, match="dtype must be 'float32' or 'bfloat16'; got 'float16'"):
        interop.from_pretrained(folder, dtype="float16")


def random_reference(name):
    """Returns a model of transformers. `RECORDED` has two of them, with their logits for `IDS`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weights in model.parameters():
        weights.normal_(0, 0.5)
    return model


def loaded_reference(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def logits_of(reference, ids):
    return reference(pytest.importorskip("torch").tensor(ids)).logits.numpy()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def greedy_ids_of(reference, prompt, n):
    ids = list(prompt)
    for _ in range(n):
        ids.append(int(logits_of(reference, [ids])[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_recorded_models_give_their_logits_and_are_saved_as_they_came(name, tmp_path):
    model = interop.from_pretrained(RECORDED / name)
    expected = np.load(RECORDED / name / "logits.npy")
    assert_allclose(model(IDS), expected, atol=1e-4)
    first = decoding.generate(model, [IDS[0, :3], IDS[1]], max_new_tokens=1, temperature=0)
    assert first[:, 0].tolist() == [expected[0, 2].argmax(), expected[1, -1].argmax()]
    interop.save_pretrained(model, tmp_path)
    assert_equal(
        *(safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path, RECORDED / name))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_agrees_with_transformers_before_and_after_fine_tuning(name, tmp_path):
    reference = random_reference(name)
    reference.save_pretrained(tmp_path / "theirs", max_shard_size="4KB")
    model = interop.from_pretrained(tmp_path / "theirs")
    assert_allclose(model(IDS), logits_of(reference, IDS), atol=1e-4)
    ids = decoding.generate(model, IDS[:1], max_new_tokens=8, temperature=0)
    assert ids[0].tolist() == greedy_ids_of(reference, IDS[0].tolist(), 8)

    model = tl.with_lora(model, rank=2)
    task = TrainTask([(IDS[:, :-1], IDS[:, 1:])], tl.CategoryCrossEntropy(), optimizers.Adam(0.01))
    Loop(model, task, random_seed=0).run(2)
    interop.save_pretrained(model, tmp_path / "ours")
    tuned = logits_of(loaded_reference(tmp_path / "ours"), IDS)
    assert_allclose(model(IDS), tuned, atol=1e-3)
    assert np.abs(tuned - logits_of(reference, IDS)).max() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_agree_with_transformers(name, capsys):
    pytest.importorskip("huggingface_hub")
    try:
        tokenizer = interop.load_tokenizer(name)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    model, reference = interop.from_pretrained(name), loaded_reference(name)
    prompt = tokenizer.encode(text := "The capital of France is a city that").ids
    assert_allclose(model(np.array([prompt])), logits_of(reference, [prompt]), atol=1e-3, rtol=0)
    expected = greedy_ids_of(reference, prompt, 50)
    assert (
        decoding.generate(model, [prompt], max_new_tokens=50, temperature=0)[0].tolist() == expected
    )
    if "gpt2" in name:
        assert main(["generate", name, "--prompt", text, "--max-tokens", "9", "--top-k", "1"]) == 0
        assert capsys.readouterr().out == tokenizer.decode(prompt + expected[:9]) + "\n"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_type": "bart"}, NotImplementedError, "model_type is 'bart'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, NotImplementedError, "rope_type is 'yarn'"),
        ({"num_hidden_layers": 3}, CheckpointError, "lacks layers.2"),
        ({"num_hidden_layers": 1}, CheckpointError, "unknown tensor layers.1"),
        ({"intermediate_size": 4}, CheckpointError, r"gate_proj.weight gives float32\[16,8\]"),
    ],
)
def test_what_does_not_fit_is_refused(change, error, message, tmp_path):
    path = shutil.copytree(RECORDED / "llama", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(error, match=message):
        interop.from_pretrained(path.parent)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_order_of_a_familys_entries_does_not_matter(name, tmp_path, monkeypatch):
    class Reversed(FAMILIES[name]):
        def mapping(self):
            return reversed(list(super().mapping()))

    usual = interop.from_pretrained(RECORDED / name)
    interop.save_pretrained(usual, tmp_path / "usual")
    monkeypatch.setitem(FAMILIES, name, Reversed)
    model = interop.from_pretrained(RECORDED / name)
    interop.save_pretrained(model, tmp_path / "reversed")
    assert_equal(to_host(model.weights), to_host(usual.weights))
    assert contents(tmp_path / "reversed") == contents(tmp_path / "usual")


def test_a_missing_setting_is_named_with_its_file(tmp_path):
    config = LLAMA | {"model_type": "llama", "rope_scaling": {"rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"config\.json lacks 'factor'"):
        interop.from_pretrained(tmp_path)


def test_caches_are_not_saved(tmp_path):
    model = interop.from_pretrained(RECORDED / "llama")
    view = model.with_mode("predict")
    view(IDS)
    interop.save_pretrained(model, tmp_path / "model")
    interop.save_pretrained(view, tmp_path / "view")
    assert contents(tmp_path / "view") == contents(tmp_path / "model")


def test_saving_copies_the_tokenizer_or_warns_that_its_folder_is_gone(tmp_path):
    source = shutil.copytree(RECORDED / "gpt2", tmp_path / "source")
    (source / "vocab.json").write_text("{}")
    model = interop.from_pretrained(source)
    for target in (tmp_path / "copy", source):
        interop.save_pretrained(model, target)
        assert (target / "vocab.json").read_text() == "{}"
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="source, which is gone"):
        interop.save_pretrained(model, tmp_path / "bare")
    assert contents(tmp_path / "bare").keys() == {"config.json", "model.safetensors"}


def test_a_new_head_keeps_the_body_and_has_no_form_in_transformers(tmp_path):
    model = interop.from_pretrained(RECORDED / "gpt2")
    classifier = tl.with_replaced(model, "*.Head", lambda: [tl.Mean(axis=1), tl.Dense(3)])
    assert classifier(IDS).shape == (2, 3)
    assert_array_equal(classifier.weights[0], model.weights[0])
    with pytest.raises(ValueError, match="have been replaced"):
        interop.save_pretrained(classifier, tmp_path)


def test_targets_that_are_not_shifted_get_a_warning():
    task = TrainTask([(IDS, IDS)], tl.CategoryCrossEntropy(), optimizers.SGD())
    with pytest.warns(UserWarning, match="learn to copy"):
        Loop(interop.from_pretrained(RECORDED / "gpt2"), task)
