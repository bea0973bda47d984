"""BERT and its relatives, against transformers, and what their folders can say."""

import json
import pickle

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import interop, models, shapes
from stackwise import layers as tl
from stackwise.interop.families.mapping import tensors_by_address
from stackwise.interop.pretrained import family_in
from stackwise.interop.template import Template
from stackwise.rewriting import Rewritten
from stackwise.rewriting.repeats import MIN_BLOCKS

COMMON = {"vocab_size": 16, "max_position_embeddings": 12}
BERT = COMMON | {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SETTINGS = {
    "bert": BERT | {"layer_norm_eps": 0.1, "hidden_act": "silu"},
    "distilbert": COMMON | {"dim": 8, "hidden_dim": 12, "n_layers": 2, "n_heads": 2},
    "roberta": BERT | {"type_vocab_size": 1, "hidden_act": "relu"},
    "xlm-roberta": BERT | {"pad_token_id": 2},
}
CLASSES = {
    "none": "AutoModel",
    "masked_lm": "AutoModelForMaskedLM",
    "classifier": "AutoModelForSequenceClassification",
    "token_classifier": "AutoModelForTokenClassification",
}
TINY = {"d_model": 8, "d_ff": 12, "n_layers": 1, "n_heads": 2, "max_len": 9}
MASK = np.arange(9) < np.array([[9], [4], [1]])
IDS = np.random.default_rng(0).integers(3, 16, MASK.shape, np.int32) * MASK
TYPES = np.int32(np.arange(9) >= 3) * MASK

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def describe_folder(folder, kind="bert", architecture="BertModel", **settings):
    config = SETTINGS[kind] | {"model_type": kind, "architectures": [architecture]} | settings
    write(folder / "config.json", config)
    return folder


def fill(folder):
    """Gives a folder random tensors, and returns them."""
    family, rng = family_in(folder), np.random.default_rng(0)
    signatures = Template(family.build(0.0), family.input_signature()).signatures
    tensors = {
        tensor.name: tensor.transform.to_tensor(rng.normal(size=signatures[address].shape))
        for address, tensor in tensors_by_address(family.mapping(), signatures).items()
    }
    tensors = {name: np.array(x, np.float32, order="C") for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return tensors


def add_modules(folder, *kinds, **pooling):
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", *kinds])
    ]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling" / "config.json", pooling)


def add_tokenizer(folder, pad_id):
    write(folder / "tokenizer_config.json", {"pad_token": "<pad>"})
    write(folder / "tokenizer.json", {"added_tokens": [{"id": pad_id, "content": "<pad>"}]})


def run(model, x=IDS):
    return np.asarray(tl.Accelerate(model, n_devices=1)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "is_tied"),
    [*((k, h, True) for k in SETTINGS for h in CLASSES), ("bert", "masked_lm", False)],
)
def test_agrees_with_transformers_in_both_directions(kind, head, is_tied, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_labels=3, tie_word_embeddings=is_tied, **SETTINGS[kind]
    )
    auto = getattr(transformers, CLASSES[head])
    reference = auto.from_config(config).eval().requires_grad_(False)
    for weights in reference.parameters():
        weights.normal_(0, 0.5)
    reference.save_pretrained(tmp_path / "theirs")
    ids = np.where(MASK, IDS, config.pad_token_id)
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(MASK)}
    if getattr(config, "type_vocab_size", 0) == 2:
        inputs["token_type_ids"], ids = torch.tensor(TYPES), np.stack([ids, TYPES], axis=1)
    expected = reference(**inputs)[0].numpy()

    model = interop.from_pretrained(tmp_path / "theirs")
    assert_allclose(run(model, ids), expected, atol=1e-4)
    interop.save_pretrained(model, tmp_path / "ours")
    again, report = auto.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert type(again).__name__ == again.config.architectures[0]
    assert not report["unexpected_keys"]
    unused = ("pooler.", *(() if is_tied else ("cls.predictions.bias",)))
    assert [name for name in report["missing_keys"] if not name.startswith(unused)] == []
    assert_allclose(again(**inputs)[0].detach(), expected, atol=1e-6)

    if head == "classifier":
        states = reference.base_model(**inputs)[0].numpy()
        mean = np.mean(states, axis=1, where=MASK[..., None])
        embedder = interop.from_pretrained(tmp_path / "theirs", head="embedding")
        assert_allclose(run(embedder, ids), mean, atol=1e-4)
        interop.save_pretrained(embedder, tmp_path / "body")
        body = transformers.AutoModel.from_pretrained(tmp_path / "body")
        assert_allclose(body(**inputs)[0].detach(), states, atol=1e-6)


@pytest.mark.slow
def test_minilm_agrees_with_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model = interop.from_pretrained(name)
    except FileNotFoundError:
        pytest.skip(f"{name} cannot be downloaded.")
    texts = ["How do I change the PIN of my card?", "Hello"]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True)
    ids, mask = np.int32(batch["input_ids"]), np.array(batch["attention_mask"], bool)
    reference = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    states = reference(torch.tensor(ids), attention_mask=torch.tensor(mask))[0].numpy()
    mean = np.mean(states, axis=1, where=mask[..., None])
    assert_allclose(run(model, ids), mean / np.linalg.norm(mean, axis=1)[:, None], atol=1e-5)
    assert family_in(name).max_length == 256


@pytest.mark.parametrize(
    ("method", "pool"),
    [
        ("mean", lambda x: x.mean(0)),
        ("first", lambda x: x[0]),
        ("last", lambda x: x[-1]),
        ("max", lambda x: x.max(0)),
        ("sum_over_root", lambda x: x.sum(0) / np.sqrt(len(x))),
        ("weighted_mean", lambda x: np.average(x, 0, 1 + np.arange(len(x)))),
    ],
)
def test_pooling_leaves_out_padding(method, pool):
    x = np.random.default_rng(0).normal(size=(4, 4, 3)).astype(np.float32)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
    expected = [pool(x[i][mask[i]]) for i in range(3)]
    pooled = run(tl.TokenPooling(method), (x, mask[:, None, None]))
    assert_allclose(pooled, [*expected, np.zeros(3)], atol=1e-6)


def test_the_embedding_follows_sentence_transformers_files(tmp_path):
    fill(describe_folder(tmp_path))
    states = run(interop.from_pretrained(tmp_path))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    add_modules(tmp_path, "Pooling", "Normalize", pooling_mode_max_tokens=False, **flags)
    joined = np.hstack([states[:, 0], np.mean(states, axis=1, where=MASK[..., None])])
    model = interop.from_pretrained(tmp_path)
    assert_allclose(run(model), joined / np.linalg.norm(joined, axis=1)[:, None], atol=1e-5)

    interop.save_pretrained(model, tmp_path / "saved")
    assert_array_equal(run(interop.from_pretrained(tmp_path / "saved")), run(model))
    add_modules(tmp_path, "Pooling", pooling_mode="cls")
    assert_allclose(run(interop.from_pretrained(tmp_path)), states[:, 0], atol=1e-5)


def test_old_names_of_tensors_load(tmp_path):
    tensors = fill(describe_folder(tmp_path))
    expected = jax.tree.leaves(interop.from_pretrained(tmp_path).weights)
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    }
    safetensors.numpy.save_file(old, tmp_path / "model.safetensors")
    np.testing.assert_equal(
        *jax.device_get([jax.tree.leaves(interop.from_pretrained(tmp_path).weights), expected])
    )


def test_the_tokenizers_padding_counts_before_the_configs(tmp_path):
    fill(describe_folder(tmp_path, pad_token_id=0))
    add_tokenizer(tmp_path, pad_id=1)
    model = interop.from_pretrained(tmp_path, head="embedding")
    assert_allclose(run(model, np.int32([[0, 5, 1, 1]])), run(model, np.int32([[0, 5]])), atol=1e-5)
    with pytest.raises(NotImplementedError, match="pad_token_id=2, but its tokenizer pads with 1"):
        interop.from_pretrained(describe_folder(tmp_path, "xlm-roberta"))


def test_longer_inputs_are_refused(tmp_path):
    assert family_in(describe_folder(tmp_path)).max_length == 12
    assert family_in(describe_folder(tmp_path, "roberta")).max_length == 10
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 8})
    fill(tmp_path)
    model = interop.from_pretrained(tmp_path)
    with pytest.raises(tl.LayerError, match="at most 8 tokens; got 9"):
        model(IDS)
    with pytest.raises(tl.LayerError, match=r"\[batch, 2, length\]; got \(1, 3, 9\)"):
        model(IDS[None])


@pytest.mark.parametrize(
    ("settings", "head", "problem"),
    [
        ({"architecture": "BertForQuestionAnswering"}, None, "QuestionAnswering.*'none' works"),
        ({"architecture": "BertLMHeadModel"}, None, "BertLMHeadModel.*'none' works"),
        ({"architecture": "BertForTokenClassification"}, "classifier", "no weights for head="),
        ({"position_embedding_type": "relative_key"}, None, "position_embedding_type is"),
        ({"is_decoder": True}, None, "is_decoder is True"),
    ],
)
def test_other_models_are_refused_by_name(settings, head, problem, tmp_path):
    with pytest.raises((NotImplementedError, ValueError), match=problem):
        interop.from_pretrained(describe_folder(tmp_path, **settings), head=head)


def test_other_modules_are_refused_by_name(tmp_path):
    add_modules(describe_folder(tmp_path), "Pooling", "Dense")
    with pytest.raises(NotImplementedError, match=r"'Dense'.*head='none' works"):
        interop.from_pretrained(tmp_path)
    family_in(tmp_path, head="none").build(0.0)
    add_modules(tmp_path, "Pooling", pooling_mode="median")
    with pytest.raises(NotImplementedError, match="pooling_mode 'median'"):
        interop.from_pretrained(tmp_path)
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    write(tmp_path / "config_sentence_transformers.json", prompts)
    with pytest.raises(NotImplementedError, match="default_prompt_name"):
        interop.from_pretrained(tmp_path)


def initialised(**options):
    model = models.BERTEncoder(16, **TINY | options)
    model.init(shapes.signature(IDS), rng=jax.random.PRNGKey(0))
    return model


@pytest.mark.slow
def test_views_adapters_and_pickles():
    model = initialised(head="masked_lm", dropout=0.5)
    view = model.with_mode("eval")
    expected = run(view)
    assert np.abs(run(model) - expected).max() > 1e-2
    assert_allclose(run(view, np.stack([IDS, 0 * IDS], axis=1)), expected, atol=1e-5)
    adapted = pickle.loads(pickle.dumps(tl.with_lora(view, ["*.Queries", "*.Values"], rank=2)))
    assert_allclose(run(adapted), expected, atol=1e-5)
    assert_allclose(run(tl.with_quantized(view)), expected, atol=1e-2)


@pytest.mark.slow
def test_it_exports_for_any_length(tmp_path):
    pytest.importorskip("flatbuffers")
    model = initialised(head="classifier", positions_follow_pad_id=True)
    interop.export(model, tmp_path / "model", any_length=True)
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_allclose(exported.call(IDS[:2, :5]), run(model, IDS[:2, :5]), atol=1e-5)


@pytest.mark.slow
def test_deep_models_are_scanned():
    model = initialised(n_layers=MIN_BLOCKS)
    assert Rewritten(model).has_scans
    assert_allclose(run(model), model(IDS), atol=1e-4)


@pytest.mark.usefixtures("native_kernels")
def test_training_uses_the_native_kernels():
    model = initialised(head="embedding", dropout=0.1)

    def loss(weights):
        return model.pure_fn(IDS, weights, model.state, jax.random.PRNGKey(0))[0].sum()

    program = jax.jit(jax.grad(loss)).lower(model.weights).as_text()
    for kernel in ("attention", "dense", "layer_norm", "gelu"):
        assert f"stackwise_{kernel}_gradient" in program
    assert "dot_general" not in program
