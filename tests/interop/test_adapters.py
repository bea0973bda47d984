"""Adapters in PEFT's format: against merged weights, and against PEFT if it is installed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

from stackwise import interop
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError
from stackwise.interop.families import FAMILIES

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers"
IDS = np.random.default_rng(0).integers(1, 16, (2, 9), np.int32)
MODULE = "model.layers.1.self_attn.v_proj"
DOWN, UP = (np.random.default_rng(0).normal(size=x).astype("f") for x in ((2, 16), (8, 2)))
FACTORS = {f"{MODULE}.lora_A.weight": DOWN, f"{MODULE}.lora_B.weight": UP}

pytestmark = pytest.mark.filterwarnings("ignore:::(peft|torch|transformers|huggingface_hub)")


@pytest.fixture(scope="module")
def llama():
    return interop.from_pretrained(RECORDED / "llama")


def write_adapter(folder, tensors=FACTORS, **settings):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    named = {f"base_model.model.{name}": x for name, x in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder


def with_random_lora(model, selector):
    model, draw = tl.with_lora(model, selector, rank=2, alpha=3), np.random.default_rng(0)
    for lora in tl.find_layers(model, tl.LoRA).values():
        adapter = lora.sublayers[1]
        adapter.weights = tuple(draw.normal(0, 0.3, x.shape).astype("f") for x in adapter.weights)
    return model


def our_logits(model):
    compiled = tl.Accelerate(model)
    return compiled(IDS) if model.n_in == 1 else compiled((IDS, IDS))[0]


@pytest.mark.parametrize("is_beside_weights", [True, False])
def test_a_folder_with_an_adapter_gives_the_adapted_model(is_beside_weights, tmp_path):
    if is_beside_weights:
        shutil.copytree(RECORDED / "llama", tmp_path, dirs_exist_ok=True)
    base = "unused" if is_beside_weights else str(RECORDED / "llama")
    model = interop.from_pretrained(write_adapter(tmp_path, base_model_name_or_path=base))
    interop.save_pretrained(model, tmp_path / "merged")
    merged, before = (
        safetensors.numpy.load_file(x / "model.safetensors")[f"{MODULE}.weight"]
        for x in (tmp_path / "merged", RECORDED / "llama")
    )
    assert_allclose(merged, before + 3 * UP @ DOWN, atol=1e-5)
    with pytest.raises(FileExistsError, match="holds a model"):  # It would then count twice.
        interop.save_adapter(model, tmp_path / "merged")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        interop.save_pretrained(model, tmp_path)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
def test_an_adapter_does_not_depend_on_how_the_base_is_kept(options, tmp_path):
    write_adapter(tmp_path, base_model_name_or_path=str(RECORDED / "llama"))
    interop.save_adapter(interop.from_pretrained(tmp_path, **options), tmp_path / "again")
    files = [x / "adapter_model.safetensors" for x in (tmp_path, tmp_path / "again")]
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"use_dora": True}, NotImplementedError, "use_dora is True"),
        ({"modules_to_save": ["score"]}, NotImplementedError, "modules_to_save is"),
        ({"bias": "all"}, NotImplementedError, "bias is 'all'"),
        ({"peft_type": "IA3"}, NotImplementedError, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, NotImplementedError, "init_lora_weights is 'pissa'"),
        ({"a_later_option": 1}, NotImplementedError, "a_later_option is 1"),
        ({"r": 4}, CheckpointError, r"need {'A': \(4, 16\)"),
        ({"target_modules": ["q_proj"]}, CheckpointError, "should have none"),
        ({"layers_to_transform": 0}, CheckpointError, "should have none"),
        ({"tensors": {"lm_head.weight": UP}}, NotImplementedError, "lm_head.weight, but"),
        ({"tensors": {"model.norm.lora_A.weight": UP}}, CheckpointError, "model.norm, which"),
        ({"tensors": {f"{MODULE}.lora_A.weight": DOWN}}, CheckpointError, "the factors of"),
    ],
)
def test_what_is_no_plain_lora_for_the_model_is_refused(change, error, message, llama, tmp_path):
    with pytest.raises(error, match=message):
        interop.load_adapter(llama, write_adapter(tmp_path, **change))


def test_what_an_adapter_would_lose_is_refused(llama, tmp_path):
    with pytest.raises(ValueError, match="has no `LoRA`"):
        interop.save_adapter(llama, tmp_path)
    model = tl.with_lora(llama, "*.Head")
    with pytest.raises(ValueError, match="have been replaced"):
        interop.save_adapter(tl.with_replaced(model, "*.Swish", tl.Relu), tmp_path)
    model.sublayers[-2].weights += 1
    with pytest.raises(ValueError, match=r"model\.norm\.weight is not as in"):
        interop.save_adapter(model, tmp_path)


def reference_for(name):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return kind.from_pretrained(RECORDED / name)


def their_logits(model):
    ids = pytest.importorskip("torch").tensor(IDS).long()
    return model.eval()(input_ids=ids, labels=ids).logits.detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "selector"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_fc"]}, ["*.Queries", "*.Values", "*.Output"]),
        (
            "llama",
            {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 5}}
            | {"alpha_pattern": {r"1\.mlp\..*": 1, "up_proj": 9}},
            "*",
        ),
        ("t5", {"target_modules": r".*\.(q|wo)", "exclude_modules": r"encoder.*q"}, "*"),
    ],
)
def test_adapters_pass_from_and_to_peft(name, settings, selector, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    torch.manual_seed(0)
    plain = their_logits(reference := reference_for(name))
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    (reference := peft.get_peft_model(reference, config)).save_pretrained(tmp_path / "theirs")
    loaded = interop.from_pretrained(tmp_path / "theirs")
    assert_allclose(our_logits(loaded), expected := their_logits(reference), atol=1e-4)
    assert np.abs(expected - plain).max() > 0.05

    own = with_random_lora(interop.from_pretrained(RECORDED / name), selector)
    for model, logits in ((loaded, expected), (own, our_logits(own))):
        interop.save_adapter(model, tmp_path / "ours")
        reference = peft.PeftModel.from_pretrained(reference_for(name), tmp_path / "ours")
        assert_allclose(their_logits(reference), logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({"dinov2", "vit"} & FAMILIES.keys()))
def test_modules_have_their_present_names_in_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    base = interop.from_pretrained(RECORDED / name, head="none")
    interop.save_adapter(tl.with_lora(base, "*.Block"), tmp_path)
    targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    reference = transformers.AutoModel.from_pretrained(RECORDED / name)
    assert set(targets) <= dict(reference.named_modules()).keys()
    assert len(tl.find_layers(interop.load_adapter(base, tmp_path), tl.LoRA)) == len(targets)
