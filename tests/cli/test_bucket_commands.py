"""The commands, on runs in a stand-in for `gs://` and in moto's S3 server on this machine."""

import json
import os
import sys
from pathlib import Path

import pytest
from buckets import stand_in_for_gcs
from helpers import logged, run_command

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

CLASSIFIER = """\
DATA = None
train.inputs = @array_inputs
array_inputs.source = %DATA
train.model = @Dense
Dense.n_units = @n_labels()
train.optimizer = @SGD
"""


def write_classifier():
    Path("table.gin").write_text(CLASSIFIER)
    rows = (f"{i},{'low' if i < 20 else 'high'}\n" for i in range(40))
    Path("rows.csv").write_text("x,label\n" + "".join(rows))


def test_every_command_gives_what_it_does_on_a_disk(stackwise, tmp_path_factory):
    pytest.importorskip("matplotlib")
    pytest.importorskip("flatbuffers")
    store = tmp_path_factory.mktemp("gcs")
    stand_in_for_gcs(store)
    write_classifier()

    def output_of(command):
        status, output, errors = stackwise(*command.split())
        assert (status, errors) == (0, ""), command
        return output

    output_of("train table.gin --data rows.csv --output-dir gs://bucket/run --steps 2")
    output_of("train gs://bucket/run/config.gin --output-dir gs://bucket/run --steps 4")
    output_of("train tiny.gin --data abc.txt --output-dir gs://bucket/text --steps 1")
    bucket = store / "bucket"
    assert [line["step"] for line in logged(bucket / "run")] == [1, 2, 4]
    for command in [
        "eval {}/run",
        "predict {}/run --data rows.csv",
        "generate {}/text --max-tokens 4 --seed 0",
    ]:
        assert output_of(command.format("gs://bucket")) == output_of(command.format(bucket))
    for command, name, content in [
        ("predict gs://bucket/run --data rows.csv -o gs://bucket/out.csv", "out.csv", b"low"),
        ("summary gs://bucket/run --diagram gs://bucket/model.svg", "model.svg", b"<svg"),
        ("plot gs://bucket/run --metric loss", "run/curves.png", b"PNG"),
        ("export gs://bucket/run", "run/model.stablehlo", b"StableHLO"),
    ]:
        assert f"gs://bucket/{name}" in output_of(command)
        assert content in (bucket / name).read_bytes()
    assert not Path("gs:").exists()

    for command, message in [
        ("eval gs://bucket/none", "gs://bucket/none does not exist"),
        ("generate gs://bucket/none", "gs://bucket/none does not exist"),
        ("export gs://bucket/run -o gs://bucket/run/model.safetensors", "which a run needs"),
        ("eval gs://bucket/run --data gs://bucket/out.csv", "URL such as gs://bucket/out.csv"),
        ("plot gs://bucket/run -o store://b/x.png", "Cannot use store://b/x.png"),
        ("train tiny.gin --output-dir store://b/run", "Cannot use store://b/run"),
    ]:
        status, _, errors = stackwise(*command.split())
        assert status == 1
        assert message in errors


ON_S3 = """
import gin, s3fs
from stackwise.cli import main

def run(command):
    gin.clear_config()
    return main(command.split())

train = "train table.gin --data rows.csv --gin train.random_seed=0 --output-dir"
store = s3fs.S3FileSystem(use_listings_cache=False)
store.mkdir("bucket")
assert run(f"{train} s3://absent/run --steps 1") == 1
assert store.ls("") == ["bucket"]
for folder in ("s3://bucket/run", "local"):
    assert run(f"{train} {folder} --steps 2") == run(f"{train} {folder} --steps 4") == 0
    assert run(f"predict {folder} --data rows.csv -o {folder}/out.csv") == 0
store.get("bucket/run", "copy", recursive=True)
"""


@pytest.mark.slow
def test_a_run_on_s3_resumes_and_predicts(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    servers = pytest.importorskip("moto.server")
    monkeypatch.chdir(tmp_path)
    write_classifier()
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    server = servers.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    try:
        result = run_command(
            *(sys.executable, "-c", ON_S3),
            FSSPEC_S3=json.dumps({"endpoint_url": endpoint, "key": "test", "secret": "test"}),
            AWS_ENDPOINT_URL=endpoint,
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
    finally:
        server.stop()
    assert "Cannot write s3://absent/run/" in result.stderr
    assert "Resuming from step 2 of s3://bucket/run/model.safetensors" in result.stdout
    assert Path("copy/out.csv").read_text() == Path("local/out.csv").read_text()
    found, expected = ([(x["step"], x["eval/loss"]) for x in logged(f)] for f in ("copy", "local"))
    assert found == expected
    assert len(list(Path("copy/eval").iterdir())) == 2
    assert not Path("s3:").exists()
