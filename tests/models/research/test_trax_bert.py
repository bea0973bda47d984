import itertools
import json
import math
import pickle
import shutil
from functools import partial

import gin
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_trees_close, assert_trees_equal, initialised, losses_of, make_loop
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from stackwise import fastmath, interop, models, shapes
from stackwise import layers as tl
from stackwise.models.research import bert

IDS, SEGMENTS = np.array([[1, 5, 3, 0]], np.int32), np.array([[0, 0, 1, 0]], np.int32)
INPUTS = (IDS, SEGMENTS, SEGMENTS)
CONFIG = {
    "model_type": "bert",
    "hidden_size": 4,
    "vocab_size": 7,
    "max_position_embeddings": 6,
    "num_attention_heads": 2,
    "intermediate_size": 5,
    "num_hidden_layers": 2,
}
small = partial(models.BERT, d_model=4, vocab_size=7, max_len=6, n_heads=2, d_ff=5, n_layers=1)


def outputs_with_known_weights(head=None):
    with fastmath.use_backend("numpy"):
        model = pickle.loads(pickle.dumps(initialised(small(head=head), INPUTS)))
        flat = [
            np.float32(0.5 * np.sin(k + 1 + 0.7 * np.arange(w.size) ** 2)).reshape(w.shape)
            for k, w in enumerate(fastmath.tree_flatten(model.weights))
        ]
        model.weights = fastmath.tree_unflatten(flat, model.weights)[0]
        assert not fastmath.tree_leaves(model.state)
        return model(INPUTS)


def test_it_gives_the_numbers_that_trax_does():
    pooled, sequence = outputs_with_known_weights()
    assert_allclose(pooled, [[-0.0455, 0.13585, 0.48264, -0.56753]], atol=2e-5)
    assert_allclose(sequence[0, 2], [0.12842, 0.37862, -0.04434, 1.04205], atol=2e-5)
    logits = outputs_with_known_weights(partial(models.BERTClassifierHead, 3))
    assert_allclose(logits, [[-0.08186, 0.5445, -0.18045]], atol=2e-5)
    numbers = outputs_with_known_weights(models.BERTRegressionHead)
    assert_allclose(numbers, np.float32([0.42105]), atol=2e-5, strict=True)


def test_the_defaults_have_the_published_number_of_weights():
    weights, _ = models.BERT().weights_and_state_signature(shapes.signature(INPUTS))
    assert sum(math.prod(w.shape) for w in fastmath.tree_leaves(weights)) == 109_482_240


def test_pretraining_adds_the_two_losses():
    gin.bind_parameter("bert.BERTMLMHead.vocab_size", 7)
    sentences, tokens = outputs_with_known_weights(partial(bert.BERTPretrainingHead, 2))
    assert (sentences.shape, tokens.shape) == ((1, 2), (1, 4, 7))
    targets = np.array([1]), np.ones(1), IDS, np.array([[0.0, 1.0, 0.0, 0.0]])
    with fastmath.use_backend("numpy"):
        loss = bert.BERTPretrainingLoss()((sentences, tokens, *targets))
    assert_allclose(loss, -log_softmax(sentences[0])[1] - log_softmax(tokens[0, 1])[5], rtol=1e-5)


# Checkpoints.


def released_tensors():
    """Yields random tensors, each with its name in Google's release and in transformers."""
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.standard_normal(shape, np.float32)

    for table, n_rows in {"word": 7, "position": 6, "token_type": 2}.items():
        name = f"bert/embeddings/{table}_embeddings"
        yield name, f"{name}/weight", random(n_rows, 4)
    norms, matrices = ["embeddings"], {"pooler/dense": (4, 4)}
    for block in "encoder/layer_0", "encoder/layer_1":
        norms += [f"{block}/attention/output", f"{block}/output"]
        for name in "self/query", "self/key", "self/value", "output/dense":
            matrices[f"{block}/attention/{name}"] = (4, 4)
        matrices |= {f"{block}/intermediate/dense": (4, 5), f"{block}/output/dense": (5, 4)}
    for name in (f"bert/{norm}/LayerNorm" for norm in norms):
        yield f"{name}/gamma", f"{name}/weight", random(4)
        yield f"{name}/beta", f"{name}/bias", random(4)
    for name, shape in matrices.items():
        yield f"bert/{name}/kernel", f"bert/{name}/weight", random(*shape)
        yield f"bert/{name}/bias", f"bert/{name}/bias", random(shape[1])


@pytest.fixture
def folder(tmp_path):
    """A small BERT in Hugging Face's format."""
    (folder := tmp_path / "bert").mkdir()
    tensors = {
        name.replace("/", ".").replace("layer_", "layer."): x.T.copy() if "kernel" in old else x
        for old, name, x in released_tensors()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def pretrained(source, **options):
    return small(**{"n_layers": 2, "mode": "train", "init_checkpoint": source} | options)


def weights_from(source, **options):
    with fastmath.use_backend("numpy"):
        return initialised(pretrained(source, **options), INPUTS).weights


def test_a_folder_gives_what_the_other_encoder_does(folder):
    tensors = {name: x for name, _, x in released_tensors()}
    with fastmath.use_backend("numpy"):
        pooled, sequence = initialised(pretrained(folder), INPUTS)(INPUTS)
        expected = interop.from_pretrained(folder)(np.stack([IDS, SEGMENTS], axis=1))
    assert_allclose(sequence, expected, atol=1e-4)
    first = expected[:, 0] @ tensors["bert/pooler/dense/kernel"] + tensors["bert/pooler/dense/bias"]
    assert_allclose(pooled, np.tanh(first), atol=1e-4)


@pytest.mark.parametrize("change", [{"n_heads": 1}, {"n_layers": 1}, {"n_layers": 3}, {"d_ff": 6}])
def test_a_checkpoint_of_other_sizes_is_refused(folder, change):
    with pytest.raises(tl.LayerError, match="Give BERT the checkpoint's sizes"):
        weights_from(folder, **change)


def test_a_checkpoint_of_another_formula_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"hidden_act": "relu"}))
    with pytest.raises(tl.LayerError, match="hidden_act is 'relu'"):
        weights_from(folder)


def test_the_checkpoint_is_read_only_when_its_values_are_needed(tmp_path):
    model, signature = pretrained(tmp_path / "none", n_layers=0), shapes.signature(INPUTS)
    model.summary(signature)
    model.output_signature(signature)
    model.weights_and_state_signature(signature)
    weights_from(tmp_path / "none", mode="eval")
    with pytest.raises(tl.LayerError, match="There is no checkpoint at"):
        model.init(signature)


def test_new_layers_leave_the_other_weights_alone(folder):
    with fastmath.use_backend("numpy"):
        model = initialised(pretrained(folder), INPUTS)
        shutil.rmtree(folder)
        adapted = tl.with_replaced(model, "*Tanh", lambda: [tl.Tanh(), bert.AddBias()])
        assert_trees_close(adapted(INPUTS), model(INPUTS))


def test_a_run_starts_from_the_checkpoint_and_resumes_without_it(folder, tmp_path):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 1}))

    def new_loop():
        model = pretrained(folder, n_layers=1, head=partial(models.BERTClassifierHead, 2))
        batch = (*INPUTS, np.array([1], np.int32), np.ones(1, np.float32))
        return make_loop(model, itertools.repeat(batch), output_dir=tmp_path / "run")

    loop = new_loop()
    assert_trees_equal(loop.model.weights[:-1], weights_from(folder, n_layers=1))
    losses = losses_of(loop, 3)
    assert losses[-1] < losses[0]
    loop.save_checkpoint()
    shutil.rmtree(folder)
    assert_trees_equal(new_loop().model.weights, loop.model.weights)


@pytest.mark.slow
def test_googles_checkpoint_gives_the_same_weights(folder, tmp_path):
    tf = pytest.importorskip("tensorflow")
    tensors = {name: x for name, _, x in released_tensors()} | {"global_step": np.int64(9)}
    prefix = tmp_path / "bert_model.ckpt"
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    with pytest.raises(tl.LayerError, match="how many heads"):
        weights_from(prefix)
    (tmp_path / "bert_config.json").write_text(json.dumps(CONFIG))
    for source in prefix, tmp_path:
        assert_trees_equal(weights_from(source), weights_from(folder))
    next(tmp_path.glob("*.data-*")).write_bytes(b"")
    with pytest.raises(tl.LayerError, match="no whole checkpoint"):
        weights_from(prefix)
