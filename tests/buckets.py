"""A stand-in for Google Cloud Storage, so that no test reaches it or looks for credentials."""

from pathlib import Path

import pytest

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("upath")


def stand_in_for_gcs(root):
    """Keeps `gs://` in a local folder from now on. Requests fail where the class's `fails` says."""
    from fsspec.implementations.dirfs import DirFileSystem

    class StandIn(DirFileSystem):
        protocol, sep, cachable = "gs", "/", False
        fails = staticmethod(lambda request, path: False)

        def __init__(self, **options):
            super().__init__(str(root), fsspec.filesystem("file", auto_mkdir=True))

        def _ask(self, request, path):
            if self.fails(request, path):
                raise OSError("503 Service Unavailable")

        def info(self, path, **options):
            self._ask("info", path)
            return super().info(path, **options)

        def isfile(self, path):  # Like the real ones, it says no when the request fails.
            return fsspec.AbstractFileSystem.isfile(self, path)

        def get_file(self, path, local):
            self._ask("get", path)
            super().get_file(path, local)

        def put_file(self, local, path):
            self._ask("put", path)
            super().put_file(local, path)

    Path(root).mkdir(exist_ok=True)
    fsspec.register_implementation("gs", StandIn, clobber=True)
    return StandIn
