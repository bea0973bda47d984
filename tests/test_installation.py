"""Installs the project in each supported way, and runs the quickstart from another folder."""

import json
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_the_quickstart_runs_after_installing(how, tmp_path):
    source, programs = tmp_path / "source", tmp_path / "venv" / "bin"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests")
    shutil.copytree(ROOT, source, ignore=unwanted)
    venv.create(programs.parent, with_pip=True)
    pip = (programs / "python", "-m", "pip")

    if how == "wheel":
        run(*pip, "wheel", "--no-deps", ".", cwd=source)
        target = list(source.glob("*.whl"))
    elif how == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *arguments, cwd=source)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["-e", source]
    run(*pip, "install", "--no-deps", *target, cwd=tmp_path)
    if how != "editable":
        shutil.rmtree(source)
    # The dependencies are borrowed from this environment, after the new one's own packages.
    (packages,) = programs.parent.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    where = (
        "import stackwise, pathlib; print(pathlib.Path(stackwise.__file__).with_name('py.typed'))"
    )
    marker = Path(run(programs / "python", "-c", where, cwd=tmp_path).stdout.strip())
    assert marker.is_file()
    assert marker.resolve().is_relative_to(tmp_path.resolve())

    result = run(programs / "stackwise", "train", "quickstart", cwd=tmp_path)
    lines = (tmp_path / "runs" / "quickstart" / "metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["eval/loss"] < 2.5
    assert len(result.stdout.partition("A sample from the model:")[2]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["macosx_14_0_arm64", "win_amd64"])
def test_the_dependencies_have_wheels_for_other_systems(platform, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    options = ["--dry-run", "--ignore-installed", "--only-binary=:all:", "--report=report.json"]
    target = [f"--platform={platform}", "--target=unused"]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *options,
        *target,
        *project["dependencies"],
        cwd=tmp_path,
    )
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    names = [item["metadata"]["name"].lower() for item in report["install"]]
    assert "jaxlib" in names
    assert [name for name in names if "tensorflow" in name] == []
