"""Tests that a model is what its folder says, comes from one commit, and goes to its shards."""

import io
import json
import shutil
import sys
import tracemalloc
from fnmatch import fnmatch
from pathlib import Path

import gin
import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import leaves
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from safetensors.numpy import load_file, save_file

import stackwise
from stackwise import distributed, interop, optimizers
from stackwise import layers as tl
from stackwise.cli import main
from stackwise.decoding.generation import generate
from stackwise.decoding.text import sample_text
from stackwise.interop import folders, tensors
from stackwise.interop.pretrained import family_in
from stackwise.models.next_token import config_of, sampling_of, stop_ids_of
from stackwise.supervised import Loop, TrainTask

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers"
IDS = np.random.default_rng(0).integers(0, 16, (2, 9), np.int32)  # Those of the recorded logits.
LOGITS = np.load(RECORDED / "llama" / "logits.npy")
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


def changed(folder, source="llama", **settings):
    """Copies a recorded model, with other settings. `...` removes one."""
    path = shutil.copytree(RECORDED / source, folder, dirs_exist_ok=True) / "config.json"
    config = json.loads(path.read_text()) | settings
    path.write_text(json.dumps({key: x for key, x in config.items() if x is not ...}))
    return folder


# config.json

LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 3.0},
        {"rope_theta": 3.0, "rope_parameters": ...},
        {"rope_theta": 3.0, "rope_parameters": LINEAR},
        {"rope_parameters": {"rope_theta": 3.0}, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 9.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 9.0, ORIGINAL: 24}, ORIGINAL: 12},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"source": "gpt2", "num_attention_heads": 4},
    ],
)
def test_settings_have_the_precedence_that_transformers_gives_them(settings, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(changed(tmp_path, **settings))
    expected = reference(torch.tensor(IDS)).logits.detach()
    assert_allclose(interop.from_pretrained(tmp_path)(IDS), expected, atol=1e-4)


FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 5}


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"model_type": "mistral", "sliding_window": 5}, 5),
        ({"model_type": "mistral", "sliding_window": None}, 32),
        ({"model_type": "mistral", "sliding_window": 5, "layer_types": [FULL, FULL]}, 32),
        ({"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0}, 32),
        ({"model_type": "qwen2", **WINDOW, "max_window_layers": 1}, 5),
        ({"model_type": "qwen2", **WINDOW, "max_window_layers": 2}, 32),
        ({"model_type": "qwen3", **WINDOW, "layer_types": [SLIDING, FULL]}, 5),
        ({"model_type": "qwen3", "max_position_embeddings": ...}, 32768),
    ],
)
def test_a_window_limits_the_length_only_if_a_layer_has_it(settings, length, tmp_path):
    assert family_in(changed(tmp_path, **settings)).max_len == length


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_causal": False}, "is_causal is False"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights is"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {FULL: LINEAR}}, "rotary settings for full_attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "has 'linear_attention'"),
        ({"source": "gpt2", "add_cross_attention": True}, "add_cross_attention is True"),
    ],
)
def test_settings_that_cannot_be_reproduced_are_refused_by_name(settings, message, tmp_path):
    with pytest.raises(NotImplementedError, match=message):
        interop.from_pretrained(changed(tmp_path, **settings))


def test_only_unknown_settings_that_may_matter_get_a_warning(tmp_path):
    harmless = {"_name_or_path": "x", "hidden_dropout": 0.1, "rope_interleaved": False, "new": None}
    with pytest.warns(UserWarning, match="has logit_scale=2, use_norm=False, which Stackwise"):
        interop.from_pretrained(changed(tmp_path, logit_scale=2, use_norm=False, **harmless))


@pytest.mark.usefixtures("on_numpy")
def test_a_stored_head_that_differs_is_used_and_saved_in_spite_of_the_flag(tmp_path):
    with pytest.warns(UserWarning, match="ties lm_head.weight to .* both are used"):
        model = interop.from_pretrained(changed(tmp_path / "a", tie_word_embeddings=True))
    assert_allclose(model(IDS), LOGITS, atol=1e-4)
    interop.save_pretrained(model, tmp_path / "b")
    assert_equal(leaves(interop.from_pretrained(tmp_path / "b").weights), leaves(model.weights))


@pytest.mark.parametrize("names", [[HEAD], [TABLE], [HEAD, TABLE]])
def test_a_tied_table_may_be_stored_under_either_name(names, tmp_path):
    stored = load_file(changed(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    table, _ = stored.pop(TABLE), stored.pop(HEAD)
    save_file(stored | dict.fromkeys(names, table), tmp_path / "model.safetensors")
    model = interop.from_pretrained(tmp_path)
    assert isinstance(model.sublayers[-1], tl.TiedLogits)
    assert_array_equal(model.weights[0], table)


@pytest.mark.usefixtures("on_numpy")
def test_a_model_without_its_head_gives_hidden_states_and_is_saved_so(tmp_path):
    source = changed(tmp_path / "a")
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    interop.save_pretrained(interop.from_pretrained(source, head="none"), tmp_path / "b")
    states = interop.from_pretrained(tmp_path / "b")(IDS)
    assert_allclose(states @ load_file(source / "model.safetensors")[HEAD].T, LOGITS, atol=1e-4)
    assert (tmp_path / "b" / "1_Pooling" / "config.json").read_text() == "{}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_model_without_its_head_loads_in_transformers(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = interop.from_pretrained(RECORDED / name, head="none")
    interop.save_pretrained(model, tmp_path)
    reference, report = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_allclose(model(IDS), reference(torch.tensor(IDS))[0].detach(), atol=1e-4)


@pytest.mark.parametrize(("given", "expected"), [(3, 3), (None, 0), (-1, 0)])
def test_the_id_of_padding_is_the_configs(given, expected, tmp_path):
    gin.bind_parameter("pad_id.name_or_folder", str(changed(tmp_path, pad_token_id=given)))
    assert interop.pad_id() == expected


# generation_config.json


def with_generation(folder, **settings):
    (changed(folder) / "generation_config.json").write_text(json.dumps(settings))
    return interop.from_pretrained(folder)


@pytest.mark.usefixtures("on_numpy")
def test_text_ends_at_any_stop_id_and_is_drawn_as_the_folder_recommends(tmp_path):
    model = interop.from_pretrained(changed(tmp_path, eos_token_id=99))
    assert (stop_ids_of(model), stop_ids_of(tl.Dense(1))) == ([99], [])
    greedy = sample_text(model, "\3\4", 6, 0, 0)
    free = generate(model, [[3, 4]], max_new_tokens=6, temperature=0)[0].tolist()
    assert len("".join(greedy)) == 6
    stop = next(x for x in free if x != free[0])
    model = with_generation(tmp_path, eos_token_id=[99, stop], do_sample=True, top_k=1)
    assert (stop_ids_of(tl.with_lora(model)), sampling_of(model)) == ([99, stop], {"top_k": 1})
    assert len("".join(sample_text(model, "\3\4", 6, 100.0, 0))) == free.index(stop)


def test_settings_for_generating_that_are_not_applied_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="asks for repetition_penalty=1.1, forced_bos_token_id=0,"):
        with_generation(tmp_path / "a", repetition_penalty=1.1, num_beams=1, forced_bos_token_id=0)
    with pytest.warns(UserWarning, match=r"b.config\.json asks for num_beams=4"):
        interop.from_pretrained(changed(tmp_path / "b", num_beams=4))


# The Hub


class FakeHub:
    """Stands in for `snapshot_download`, for the one model 'me/tiny'."""

    def __init__(self, root):
        self.root, self.main, self.after_a_download = root, None, lambda: None

    def publish(self, letter, **settings):
        self.main = letter * 40
        return changed(self.root / "remote" / self.main, **settings)

    def __call__(self, name, *, revision, allow_patterns, tqdm_class):
        commit = self.main if revision in (None, "main") else revision
        (folder := self.root / "cache" / commit).mkdir(parents=True, exist_ok=True)
        for path in list((self.root / "remote" / commit).iterdir()):
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, folder)
        self.after_a_download()
        return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "snapshot_download", fake)
    monkeypatch.chdir(tmp_path)
    return fake


def test_one_call_reads_one_commit_and_only_the_weights_that_it_needs(hub):
    remote = hub.publish("a")
    (remote / "model.safetensors").rename(remote / "part[1].safetensors")
    (remote / "model.fp16.safetensors").touch()
    index = {"weight_map": {HEAD: "part[1].safetensors"}}
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.after_a_download = lambda: hub.publish("b")
    origin = json.loads(interop.from_pretrained("me/tiny").traits.origin)
    assert (origin["name"], origin["revision"]) == ("me/tiny", "a" * 40)
    assert [x.name for x in hub.root.glob("cache/*/*.safetensors")] == ["part[1].safetensors"]


RUN = """
from_pretrained.name_or_folder = 'me/tiny'
train.inputs = @text_inputs
text_inputs.path = 'text.txt'
text_inputs.next_token = True
text_inputs.length = 8
train.optimizer = @SGD
train.metrics = {}
train.eval_steps = 1
"""


def train(model, steps):
    gin.clear_config()
    Path("text.txt").write_text("\t\n\t\t\n\n\t" * 50)  # These bytes are among the 16 ids.
    Path("run.gin").write_text(f"{RUN}train.model = {model}\n")
    return main(["train", "run.gin", "--output-dir", "run", "--steps", str(steps)])


@pytest.mark.filterwarnings("ignore:The run goes on with other settings")
def test_a_run_keeps_to_the_commit_that_it_began_with(hub, capsys):
    hub.publish("a")
    assert train("@from_pretrained()", steps=1) == 0
    hub.publish("b", rms_norm_eps=1.0)
    assert config_of(stackwise.load("run").model)["rms_norm_eps"] == 1e-6
    assert train("@from_pretrained()", steps=2) != 0
    assert f"began with commit {'a' * 40} of me/tiny" in capsys.readouterr().err
    shutil.rmtree(hub.root / "cache" / hub.main)
    assert train("@from_pretrained", steps=2) == 0
    assert not (hub.root / "cache" / hub.main).exists()
    assert json.loads(Path("run", "commits.json").read_text()) == {"me/tiny": "a" * 40}
    assert folders.fetch_folder("me/tiny", []).name == "b" * 40


@pytest.mark.parametrize("n_bytes", [0, 5000])
def test_a_download_shows_one_bar_and_a_cached_model_none(n_bytes, hub, monkeypatch):
    def download(name, *, tqdm_class, **options):
        total = tqdm_class(name="huggingface_hub.snapshot_download", total=0, mininterval=0)
        for bar in (total, tqdm_class(name="other", desc="Other", total=3, mininterval=0)):
            bar.total += n_bytes
            bar.update(n_bytes)
            bar.set_description("Done")
        return "folder"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    folders.fetch_folder("me/tiny", [])
    lines = [x for x in sys.stderr.getvalue().splitlines() if x.strip()]
    assert {line[:19] for line in lines} == ({"Downloading me/tiny"} if n_bytes else set())


# Memory and devices


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_pieces_make_up_the_same_weights(options, tmp_path, monkeypatch):
    path = changed(tmp_path) / "model.safetensors"
    save_file({k: x.astype(ml_dtypes.bfloat16) for k, x in load_file(path).items()}, path)
    whole = interop.from_pretrained(tmp_path, **options)
    monkeypatch.setattr(tensors, "_PIECE_SIZE", 50)
    in_pieces = interop.from_pretrained(tmp_path, **options)
    for ours, theirs in zip(leaves(in_pieces.weights), leaves(whole.weights), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_reading_a_large_matrix_makes_no_second_copy(tmp_path):
    path = changed(tmp_path, vocab_size=2**19) / "model.safetensors"
    large = np.ones((2**19, 16), np.float32)
    save_file(load_file(path) | {HEAD: large, TABLE: large}, path)
    family = family_in(tmp_path)
    (head,) = [entry.weights for entry in family.mapping() if entry.path.endswith("Head")]
    with tensors.TensorFiles(family) as files:
        tracemalloc.start()
        files.read(head, stackwise.shapes.signature(large.T), "float32")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert large.nbytes < peak < 1.5 * large.nbytes


@pytest.mark.usefixtures("all_devices")
def test_weights_go_straight_to_their_shards():
    model = interop.from_pretrained(RECORDED / "llama")
    arrays = jax.tree.leaves(model.weights)
    assert all(x.addressable_shards[0].data.size * 4 == x.size for x in arrays)

    rule = {"mesh": {"batch": 1, "model": 2}, "sharding": distributed.TensorParallel()}
    table = interop.from_pretrained(RECORDED / "llama", **rule).weights[0]
    assert [shard.data.shape for shard in table.addressable_shards] == [(8, 16)] * 2
    table = interop.from_pretrained(RECORDED / "llama", mesh={"batch": 1}).weights[0]
    assert len(table.devices()) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("all_devices")
def test_a_model_that_was_loaded_in_shards_generates_and_trains():
    model = interop.from_pretrained(RECORDED / "llama")
    first = generate(model, IDS[:1], max_new_tokens=1, temperature=0)
    assert first[0, 0] == LOGITS[0, -1].argmax()
    ids, trained = np.tile(IDS, (2, 1)), []
    for mesh in (None, {"batch": 1}):
        model = interop.from_pretrained(RECORDED / "llama", mesh=mesh)
        task = TrainTask([(ids[:, :-1], ids[:, 1:])], tl.CategoryCrossEntropy(), optimizers.SGD())
        Loop(model, task, random_seed=0, sharding=distributed.FullyShard()).run(1)
        trained.append(distributed.to_host(model.weights[0]))
    assert_array_equal(*trained)
