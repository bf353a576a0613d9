"""A run folder. Nothing in it is overwritten, and a file under its final name is always whole."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from doppler_engine.errors import RunError, refuse
from doppler_engine.runtime.results import Result

CONFIG = "config.yaml"
RESULTS = "results.jsonl"
PARTIAL_RESULTS = "results.partial.jsonl"
METRICS = "metrics.json"
RECEIPT = "receipt.json"


def unique_name() -> Path:
    return Path.cwd() / "runs" / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"


def refuse_unusable(path: Path) -> None:
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        if nearest != path and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise refuse("output.dir", f"cannot write to {path}: {nearest} is not a writable folder")
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise refuse("output.dir", f"{path} is in use, and a run never overwrites; name a new folder, or `auto`")
    except OSError as error:
        raise refuse("output.dir", f"cannot use {path}: {error.strerror}") from error


def read_results(folder: Path) -> list[Result]:
    with (folder / RESULTS).open("rb") as file:
        return [Result(**json.loads(line)) for line in file]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_unusable(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Creating this file claims the folder, should two runs want it at once.
            self._partial = (path / PARTIAL_RESULTS).open("xb", buffering=0)
        except OSError as error:
            raise refuse("output.dir", f"cannot write to {path}: {error.strerror}") from error

    def append(self, result: Result) -> None:
        line = memoryview(json.dumps(vars(result), ensure_ascii=False, allow_nan=False).encode() + b"\n")
        with self._writing(PARTIAL_RESULTS):
            while line:
                line = line[self._partial.write(line) :]

    def publish_results(self) -> None:
        with self._writing(RESULTS):
            os.fsync(self._partial.fileno())
            self.close()
            (self.path / PARTIAL_RESULTS).rename(self.path / RESULTS)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(content, indent=2, allow_nan=False) + "\n")

    def write_text(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.tmp"
        with self._writing(name):
            try:
                with draft.open("wb") as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
                draft.rename(self.path / name)
            finally:
                draft.unlink(missing_ok=True)

    def close(self) -> None:
        self._partial.close()

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from error
