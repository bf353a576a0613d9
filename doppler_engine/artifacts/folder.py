"""Where a checkpoint's files are: in a folder of the user's, or in the hub's cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from doppler_engine.artifacts.manifest import ListedFile
from doppler_engine.errors import InputError, reading

_LFS_POINTER = b"version https://git-lfs"


class Folder:
    def __init__(self, source: str, commit: str | None, path: Path) -> None:
        self.source = source
        self.commit = commit
        self.path = path

    def fetch(self, names: Sequence[str]) -> None:
        """A local folder has nothing to fetch."""

    def peek(self, name: str, size: int) -> bytes:
        """The first bytes of a file that is yet to be fetched. For any other, none."""
        return b""

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def file(self, name: str) -> Path:
        """The path of a file, which must exist and must not be a Git LFS pointer."""
        path = self.path / name
        with reading(path):
            if not path.is_file():
                raise InputError(f"{self.source} lacks the file {name}")
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return path

    def listing(self, name: str) -> ListedFile:
        """The entry of a file that no manifest lists. The hub's cache names a large file after its SHA-256."""
        blob = self._blob(name)
        return ListedFile(name, None, "sha256", blob if blob and re.fullmatch("[0-9a-f]{64}", blob) else None)

    def refuse_link_out(self, name: str) -> None:
        target = (self.path / name).resolve()
        if not target.is_relative_to(self.path.resolve()) and not self._blob(name):
            raise InputError(f"{self.path / name} is a link to {target}, which is outside the checkpoint's folder")

    def _blob(self, name: str) -> str | None:
        if not (path := self.path / name).is_symlink():
            return None
        target, here = path.parent / path.readlink(), path.parent.resolve()
        store = target.parent.resolve()
        return target.name if store.name == "blobs" and here.is_relative_to(store.with_name("snapshots")) else None


class HubFolder(Folder):
    """A hub repository, or its subfolder `below`. The files in `first` are fetched at once, and others on demand."""

    def __init__(self, source: str, repository: str, below: str, revision: str, first: Sequence[str]) -> None:
        self._repository = repository
        self._below = below
        snapshot = self._snapshot(revision, first)
        super().__init__(source, snapshot.name, snapshot / below)

    def fetch(self, names: Sequence[str]) -> None:
        if self.commit and not all(map(self.has, names)):
            self._snapshot(self.commit, names)

    def peek(self, name: str, size: int) -> bytes:
        from doppler_engine.artifacts.hub import peek

        if not self.commit or self.has(name):
            return b""
        return peek(self._repository, self.commit, f"{self._below}/{name}".lstrip("/"), size)

    def _snapshot(self, revision: str, names: Sequence[str]) -> Path:
        from doppler_engine.artifacts.hub import fetch  # slow to import, and a local folder does not need it

        return fetch(self._repository, revision, [f"{self._below}/{name}".lstrip("/") for name in names])
