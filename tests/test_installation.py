"""Installs the project in each supported way, and runs the quickstart from another folder."""

import json
import re
import shutil
import site
import tomllib
import venv
from pathlib import Path

import pytest
from helpers import logged, run_command, run_python

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the project for pip to build in, with the original off the import path."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=unwanted)


@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_the_quickstart_runs_after_installing(how, source, tmp_path):
    """The code is the same each way, so only the wheel trains to the end. Git has no compiler."""
    programs = tmp_path / "venv" / "bin"
    venv.create(programs.parent, with_pip=True)
    pip = (programs / "python", "-m", "pip")

    if how == "wheel":
        run_command(*pip, "wheel", "--no-deps", ".", cwd=source)
        target = list(source.glob("*.whl"))
    elif how == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run_command("git", *arguments, cwd=source)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["-e", source]
    compilers = {"CC": "absent", "CXX": "absent"} if how == "git" else {}
    run_command(*pip, "install", "--no-deps", *target, cwd=tmp_path, **compilers)
    if how != "editable":
        shutil.rmtree(source)
    # The dependencies are borrowed from this environment, after the new one's own packages.
    (packages,) = programs.parent.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    where = (
        "import stackwise, pathlib; print(pathlib.Path(stackwise.__file__).with_name('py.typed'))"
    )
    marker = Path(run_command(programs / "python", "-c", where, cwd=tmp_path).stdout.strip())
    assert marker.is_file()
    assert marker.resolve().is_relative_to(tmp_path.resolve())

    flags = [] if how == "wheel" else ["--steps", "3"]
    result = run_command(programs / "stackwise", "train", "quickstart", *flags, cwd=tmp_path)
    is_native = how != "git" and shutil.which("c++")
    assert ("with native kernels" if is_native else "with XLA's kernels") in result.stdout
    last = logged(tmp_path / "runs" / "quickstart")[-1]
    if how == "wheel":
        assert last["eval/loss"] < 2.5
    else:
        assert last["step"] == 3
    assert len(result.stdout.partition("A sample from the model:")[2]) > 100


def would_install(*arguments, cwd):
    """Returns the names of all that pip would install in an empty environment."""
    options = ["--dry-run", "--ignore-installed", "--report=report.json"]
    run_python("-m", "pip", "install", *options, *arguments, cwd=cwd)
    report = json.loads((cwd / "report.json").read_text(encoding="utf-8"))
    return {item["metadata"]["name"].lower().replace("_", "-") for item in report["install"]}


def test_the_extra_all_has_what_users_need_but_no_tensorflow(source):
    names, extras = would_install(".[all]", cwd=source), PROJECT["optional-dependencies"]
    for extra in extras.keys() - {"bench", "dev", "docs", "tensorflow", "tfds"}:
        assert {re.match(r"[\w-]+", requirement)[0] for requirement in extras[extra]} <= names
    assert [name for name in names if "tensorflow" in name] == []


@pytest.mark.parametrize("platform", ["macosx_14_0_arm64", "win_amd64"])
def test_the_dependencies_have_wheels_for_other_systems(platform, tmp_path):
    options = ["--only-binary=:all:", f"--platform={platform}", "--target=unused"]
    names = would_install(*options, *PROJECT["dependencies"], cwd=tmp_path)
    assert "jaxlib" in names
    assert [name for name in names if "tensorflow" in name] == []
