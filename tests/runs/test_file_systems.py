"""File systems that lack an operation, and what killed saves leave behind."""

import errno
import os
import stat

import pytest
from helpers import X, initialised, make_loop, saved_step, small_classifier

from stackwise.checkpoints.files import UNFINISHED_SHARDS
from stackwise.errors import FolderInUse


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_a_run_warns_and_still_notices_another(tmp_path, monkeypatch, number):
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", failing_with(number))
    (tmp_path / ".lock").write_text("left by a run that was killed")
    with pytest.warns(UserWarning, match="has no locks"):
        (loop := make_loop(output_dir=tmp_path)).run(2)
    (tmp_path / ".writer").write_text("another process")
    with pytest.warns(UserWarning, match="has no locks"), pytest.raises(FolderInUse):
        loop.run(1)
    assert saved_step(tmp_path) == 2


@pytest.mark.parametrize(("name", "number"), [("chmod", errno.EPERM), ("fsync", errno.EINVAL)])
def test_a_run_needs_neither_chmod_nor_sync(tmp_path, monkeypatch, name, number):
    monkeypatch.setattr(os, name, failing_with(number))
    make_loop(output_dir=tmp_path).run(2)
    assert saved_step(tmp_path) == 2


def test_a_folder_sync_that_really_fails_is_an_error(tmp_path, monkeypatch):
    fail = failing_with(errno.EIO)
    monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and fail())
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        initialised(small_classifier(), X).save_to_file(tmp_path / "model.safetensors")


def test_later_saves_remove_unfinished_shards(tmp_path):
    for name in ("model", "model_7"):
        (tmp_path / f"{name}.safetensors.0a1b2c3d{UNFINISHED_SHARDS}").mkdir()
    initialised(small_classifier(), X).save_to_file(tmp_path / "model.safetensors")
    assert [path.name[:7] for path in tmp_path.glob("*.shards*")] == ["model_7"]
    (tmp_path / "model.safetensors").unlink()
    make_loop(output_dir=tmp_path).run(1)
    assert list(tmp_path.glob("*.shards*")) == []


def test_orbax_calls_its_unfinished_folders_that():
    assert pytest.importorskip("orbax.checkpoint").utils.TMP_DIR_SUFFIX in UNFINISHED_SHARDS
