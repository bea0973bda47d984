"""Runs and files in buckets: fsspec's `memory://`, and a stand-in for `gs://`."""

import json
import re
import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pytest
from buckets import fsspec, stand_in_for_gcs
from helpers import (
    BATCH,
    Hooks,
    X,
    assert_trees_equal,
    evaluated_loop,
    initialised,
    logged,
    make_loop,
    saved_step,
    small_classifier,
)

import stackwise
from stackwise import data, interop, optimizers, supervised
from stackwise import layers as tl
from stackwise.checkpoints.formats import read_checkpoint
from stackwise.checkpoints.record import Record, checksum, encode
from stackwise.data.legacy.counting import save_data_counters
from stackwise.errors import CheckpointError, FolderInUse
from stackwise.process import cache_compilations
from stackwise.storage import as_path

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERY_STEP = {"eval_at": lambda _: True, "checkpoint_at": lambda _: True}


@pytest.fixture(autouse=True)
def _nothing_lands_in_the_working_folder(tmp_path, monkeypatch):
    for name in ("work", "temp"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    yield
    assert list((tmp_path / "work").iterdir()) == []


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def gcs(tmp_path):
    """The stand-in. `gs://b/run` is its `run`."""
    stand_in = stand_in_for_gcs(tmp_path / "gcs")
    stand_in.run = tmp_path / "gcs" / "b" / "run"
    return stand_in


def files_in(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return sorted(re.sub(r"tfevents.*\.", "", name) for name in names if name != ".lock")


def test_a_resumed_run_leaves_what_a_local_one_does(url, tmp_path):
    options = {"permanent_checkpoint_at": lambda step: step == 2, "checkpoint_low_metric": "loss"}
    for folder in (tmp_path / "local", url):
        evaluated_loop(output_dir=folder, **options, **EVERY_STEP).run(2)
        loop = evaluated_loop(output_dir=folder, **options, **EVERY_STEP)
        loop.run(2)
    assert loop.output_dir == url
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    local, copy = tmp_path / "local", tmp_path / "copy"
    assert files_in(copy) == files_in(local)
    assert {"model_2.safetensors", "eval/events.out.0001"} <= set(files_in(copy))
    assert [x["eval/loss"] for x in logged(copy)] == [x["eval/loss"] for x in logged(local)]
    found, expected = (read_checkpoint(x / "model.safetensors").trees for x in (copy, local))
    assert_trees_equal(found, expected)
    assert list((tmp_path / "temp").iterdir()) == []

    loop.load_checkpoint(url, "model_2")
    loop.run(1)
    lines = as_path(f"{url}/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl.gz"])
@pytest.mark.parametrize("spelling", [str, Path, as_path])
def test_a_model_is_saved_and_loaded(url, name, spelling):
    model, twin = initialised(small_classifier(), X), small_classifier()
    model.save_to_file(spelling(f"{url}/{name}"))
    twin.init_from_file(spelling(url))
    assert_trees_equal(twin.weights, model.weights)
    as_path(f"{url}/{name}").write_bytes(as_path(f"{url}/{name}").read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=f"{url}/{name} is damaged"):
        twin.init_from_file(url)
    with pytest.raises(FileNotFoundError, match=f"{url}/other"):
        twin.init_from_file(f"{url}/other")


@pytest.mark.parametrize("use_loop", [True, False])
def test_train_starts_from_a_checkpoint_in_a_bucket(url, use_loop):
    model, twin = initialised(small_classifier(), X), small_classifier()
    model.save_to_file(f"{url}-first.safetensors")
    supervised.train(
        url,
        small_classifier(),
        inputs=data.Inputs(lambda _: [BATCH]),
        optimizer=optimizers.SGD,
        lr_schedule_fn=lambda: lambda step: 1e-30,
        metrics={},
        steps=1,
        eval_steps=1,
        use_loop=use_loop,
        init_checkpoint=f"{url}-first.safetensors",
    )
    twin.init_from_file(url)
    assert_trees_equal(twin.weights[0][0], model.weights[0][0])


def test_traxs_side_files_are_read_from_a_bucket(url):
    folder = FIXTURES / "trax" / "checkpoints" / "dense_bf16"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    found, expected = (read_checkpoint(x / "model.pkl.gz") for x in (as_path(url), folder))
    assert_trees_equal(
        (found.weights, found.read_slots()), (expected.weights, expected.read_slots())
    )


def test_a_pretrained_model_is_saved_and_loaded(url):
    model = interop.from_pretrained(FIXTURES / "transformers" / "gpt2")
    interop.save_pretrained(model, url)
    twin = interop.from_pretrained(url)
    assert_trees_equal(twin.weights, model.weights)
    interop.save_pretrained(twin, url)


@pytest.mark.parametrize(
    "fails",
    [
        lambda request, path: True,
        lambda request, path: request == "put" and path.endswith(".safetensors"),
    ],
    ids=["outage", "checkpoint"],
)
def test_a_failed_upload_keeps_the_old_checkpoint_and_the_new_one(gcs, fails):
    def break_the_bucket(loop, step):
        if step == 3:
            gcs.fails = staticmethod(fails)

    hooks = [Hooks(on_step_begin=break_the_bucket)]
    loop = make_loop(output_dir="gs://b/run", callbacks=hooks, **EVERY_STEP)
    with pytest.raises(ConnectionError, match=r"gs://b/run/.*503") as failure:
        loop.run(5)
    refuge = re.search(r"is in (\S+) instead", str(failure.value))[1]
    assert (saved_step(gcs.run), saved_step(refuge)) == (2, 3)

    gcs.fails = staticmethod(lambda *_: False)
    shutil.copytree(refuge, gcs.run, dirs_exist_ok=True)
    resumed, unbroken = make_loop(output_dir="gs://b/run"), make_loop()
    for each in (resumed, unbroken, loop):
        each.run(5 - each.step)
        assert_trees_equal(each.model.weights, resumed.model.weights)


def test_a_failed_upload_of_a_log_still_saves_the_step(gcs):
    gcs.fails = staticmethod(lambda request, path: request == "put" and "tfevents" in path)
    with pytest.raises(ConnectionError, match="Cannot write gs://b/run/train/events"):
        make_loop(output_dir="gs://b/run").run(5)
    assert saved_step(gcs.run) == 1


def test_a_bucket_that_does_not_answer_is_neither_empty_nor_damaged(gcs):
    make_loop(output_dir="gs://b/run").run(1)
    for failing in ("info", "get"):
        gcs.fails = staticmethod(lambda request, _, failing=failing: request == failing)
        with pytest.raises(ConnectionError, match=r"Cannot read gs://b/run/model\.safetensors"):
            make_loop(output_dir="gs://b/run")


def test_a_run_stops_at_its_next_save_once_another_has_started(gcs):
    def start_another(loop, step):
        if step == 3:
            (gcs.run / ".writer").write_text("another process")

    hooks = [Hooks(on_step_begin=start_another)]
    with pytest.raises(FolderInUse, match="Another process has written to gs://b/run"):
        make_loop(output_dir="gs://b/run", callbacks=hooks, **EVERY_STEP).run(5)
    assert saved_step(gcs.run) == 2


def test_shards_that_were_copied_to_a_bucket_are_refused(url):
    import safetensors.numpy

    arrays, metadata = encode(Record({"x": np.ones(1)}, {}))
    metadata["shards"] = json.dumps({"folder": "model.safetensors.0a.shards"})
    metadata["checksum"] = checksum(metadata, arrays)
    as_path(f"{url}/model.safetensors").write_bytes(safetensors.numpy.save(arrays, metadata))
    with pytest.raises(CheckpointError, match="Copy both to a disk"):
        small_classifier().init_from_file(url)


@pytest.mark.parametrize("spelling", [str, Path])
@pytest.mark.parametrize(
    "use",
    [
        lambda path: make_loop(output_dir=path),
        lambda path: make_loop().load_checkpoint(path),
        lambda path: initialised(tl.Dense(1), X).save_to_file(path),
        lambda path: tl.Dense(1).init_from_file(path),
        save_data_counters,
        lambda path: data.text_inputs(path),
        lambda path: data.array_inputs(path),
        interop.from_pretrained,
        stackwise.load,
        cache_compilations,
    ],
)
def test_an_unknown_scheme_is_refused_by_name(use, spelling):
    with pytest.raises(ValueError, match="store://bucket/x"):
        use(spelling("store://bucket/x"))


def test_names_that_only_look_like_urls_are_local(tmp_path):
    assert as_path("./gs:/b") == Path.cwd() / "gs:" / "b"
    assert as_path(f"file://{tmp_path}") == tmp_path
    for name in ("C:/runs", "lr:0.1/run", "runs/10:30:/x"):
        assert as_path(name) == Path(name)


def test_a_name_that_fsspec_would_take_for_a_pattern_is_refused(url):
    with pytest.raises(ValueError, match=r"run\[1\]\. Name a bucket, without"):
        as_path(f"{url}[1]")


def test_a_missing_library_names_the_extra(monkeypatch):
    def fail(scheme):
        raise ImportError(scheme)

    monkeypatch.setattr(fsspec, "get_filesystem_class", fail)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[cloud\]"):
        as_path("memory://b/run")
