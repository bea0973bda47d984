"""Compares ViT, DINOv2 and ResNet with transformers: live, and through recorded tiny models."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import stackwise
from stackwise import fastmath, interop, shapes
from stackwise import layers as tl
from stackwise.cli import main
from stackwise.distributed import to_host

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers"
CONFIG = Path(__file__).parents[2] / "configs" / "finetune_images.gin"
IMAGES = np.random.default_rng(0).normal(size=(2, 22, 17, 3)).astype(np.float32)
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 2]}
CONFIGS = {
    "vit": ("vit", VIT | {"image_size": 12, "intermediate_size": 6}),
    "oblong vit": (
        "vit",
        VIT
        | {"image_size": [22, 17], "patch_size": [4, 8], "intermediate_size": 6, "qkv_bias": False}
        | {"hidden_act": "relu", "layer_norm_eps": 0.1, "num_hidden_layers": 2},
    ),
    "dinov2": ("dinov2", VIT | {"image_size": 28, "mlp_ratio": 1}),
    "gated dinov2": (
        "dinov2",
        VIT | {"image_size": 8, "use_swiglu_ffn": True, "num_hidden_layers": 2},
    ),
    "resnet": ("resnet", RESNET),
    "early resnet": (
        "resnet",
        RESNET | {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
    ),
    "basic resnet": ("resnet", RESNET | {"layer_type": "basic", "embedding_size": 8}),
}
KINDS = ["vit", "dinov2", "resnet"]

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


def random_reference(name):
    """Returns a classifier of transformers. `RECORDED` has three, with logits for `IMAGES`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, num_labels=3, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith(("running_var", "normalization.weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim == 4 else 0.4)
    return model.eval().requires_grad_(False)


def outputs_of(reference):
    config, pixels = reference.config, pytest.importorskip("torch").tensor(IMAGES)
    needs_asking = config.model_type == "vit" and config.image_size == 12
    options = {"interpolate_pos_encoding": True} if needs_asking else {}
    return reference(pixels.permute(0, 3, 1, 2), **options)


def hidden_states_of(body):
    states = outputs_of(body).last_hidden_state.numpy()
    return states.transpose(0, 2, 3, 1) if states.ndim == 4 else states


def tensors_in(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: x for name, x in tensors.items() if not name.endswith("mask_token")}


def run(model):
    return jax.jit(model.pure_fn)(IMAGES, model.weights, model.state, model.rng)[0]


def changed(kind, folder, **settings):
    shutil.copytree(RECORDED / kind, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_recorded_models_give_their_logits_and_are_saved_as_they_came(kind, tmp_path):
    model = interop.from_pretrained(RECORDED / kind)
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(run(copy), np.load(RECORDED / kind / "logits.npy"), atol=1e-4)
    interop.save_pretrained(model, tmp_path)
    assert_equal(tensors_in(tmp_path), tensors_in(RECORDED / kind))


def test_a_resnet_keeps_its_statistics_until_it_is_unfrozen():
    model = interop.from_pretrained(RECORDED / "resnet")
    arguments = IMAGES, model.weights, model.state, model.rng
    assert_equal(to_host(jax.jit(model.pure_fn)(*arguments)[1]), to_host(model.state))
    expected = np.load(RECORDED / "resnet" / "logits.npy")
    tl.unfreeze(model)
    assert abs(run(model) - expected).max() > 0.01
    assert_allclose(run(model.with_mode("eval")), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("vit", {"head_dim": 2}, "head_dim is 2"),
        ("vit", {"architectures": ["ViTForMaskedImageModeling"]}, "Modeling.*head='none'"),
        ("resnet", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("resnet", {"layer_type": "preactivation"}, "layer_type is 'preactivation'"),
        ("resnet", {"model_type": "timm_wrapper"}, "model of timm"),
        ("resnet", {"model_type": None, "pretrained_cfg": {}}, "model of timm"),
    ],
)
def test_other_settings_are_refused_by_name(kind, settings, message, tmp_path):
    with pytest.raises(NotImplementedError, match=message):
        interop.from_pretrained(changed(kind, tmp_path, **settings))


def test_a_bare_model_has_no_classifier(tmp_path):
    changed("dinov2", tmp_path, architectures=["Dinov2Model"])
    with pytest.raises(ValueError, match=r"no classifier.*finetune_images"):
        interop.from_pretrained(tmp_path, head="classifier")


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_each_head_agrees_with_transformers_and_is_saved_for_it(name, tmp_path):
    reference, transformers = random_reference(name), pytest.importorskip("transformers")
    reference.save_pretrained(tmp_path / "whole")
    reference.base_model.save_pretrained(tmp_path / "bare")
    embeddings = []
    reference.classifier.register_forward_pre_hook(lambda _, x: embeddings.append(x[0].flatten(1)))
    logits, states = outputs_of(reference).logits, hidden_states_of(reference.base_model)

    with fastmath.use_backend("numpy"):  # It need not compile. The recorded models run on JAX.
        classifier, body = (interop.from_pretrained(tmp_path / x) for x in ("whole", "bare"))
        embedder = interop.from_pretrained(tmp_path / "whole", head="embedding")
        for model, expected in [(classifier, logits), (body, states), (embedder, embeddings[0])]:
            assert_allclose(model(IMAGES), expected, atol=1e-4)

    interop.save_pretrained(classifier, tmp_path / "ours")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "ours")
    assert_allclose(outputs_of(theirs).logits.detach(), logits, atol=1e-6)
    interop.save_pretrained(embedder, tmp_path / "ours")
    assert_equal(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "bare"))
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "ours").requires_grad_(False)
    assert [type(theirs).__name__] == theirs.config.architectures
    assert_allclose(hidden_states_of(theirs), states, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_adapted_quantized_and_exported_models_keep_their_logits(kind, tmp_path):
    pytest.importorskip("flatbuffers")
    model = tl.with_lora(interop.from_pretrained(RECORDED / kind), rank=2)
    expected = np.load(RECORDED / kind / "logits.npy")
    interop.export(model, tmp_path / "model", shapes.signature(IMAGES[:1]))
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_allclose(exported.call(IMAGES), expected, atol=1e-4)
    quantized = interop.from_pretrained(RECORDED / kind, quantize="int8")
    assert_allclose(run(quantized), expected, atol=0.02 * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_finetune_images_learns_and_its_run_keeps_the_preprocessing(kind, tmp_path):
    image = pytest.importorskip("PIL.Image")
    rng, colours = np.random.default_rng(0), ["red", "blue"]
    for i in range(40):
        pixels = rng.integers(0, 80, (9, 8 + i % 3, 3), np.uint8)
        pixels[..., 2 * (i % 2)] += 150
        (path := tmp_path / "images" / colours[i % 2] / f"{i}.png").parent.mkdir(0o777, True, True)
        image.fromarray(pixels).save(path)
    (changed(kind, tmp_path / "model") / "preprocessor_config.json").write_text("{}")
    bindings = [f"PRETRAINED='{tmp_path / 'model'}'", "image_inputs.size=12"]
    bindings += ["freeze_all_but_last.n=1", "warmup_cosine.max_value=0.01"]
    folders = [f"--data={tmp_path / 'images'}", f"--output-dir={tmp_path / 'run'}"]
    assert not main(["train", str(CONFIG), *folders, *(f"--gin={x}" for x in bindings)])

    trained = stackwise.load(tmp_path / "run")
    paths = [tmp_path / "images" / colours[i] / f"{i}.png" for i in range(2)]
    assert [x["prediction"] for x in trained.predict(paths)] == colours
    assert json.loads((tmp_path / "run" / "preprocessing.json").read_text())["shape"] == [12, 12, 3]
    assert trained.encode(paths).min() < 0
    models = trained.model, interop.from_pretrained(RECORDED / kind)
    assert_array_equal(*(jax.tree.leaves(model.weights)[0] for model in models))
