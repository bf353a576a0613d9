"""A run folder: its files' names, writing one, and reading one."""

import errno
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from doppler_engine.artifacts.digests import file_sha256
from doppler_engine.artifacts.manifest import inside_name
from doppler_engine.artifacts.probe_tensors import PROBE_MEANS, PROBE_TENSORS, probe_tensor_files
from doppler_engine.config.load import config_sha256, relocated, saved_tree
from doppler_engine.config.paths import follow_move
from doppler_engine.config.root import Config
from doppler_engine.engine.results import Row
from doppler_engine.errors import InputError, reading, refuse
from doppler_engine.experiments.receipt import File, Receipt, described_files, file_changes, now
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.storage import DRAFTS, read_stored, upgraded, version_of, writing
from doppler_engine.tasks.registry import load_config
from doppler_engine.tasks.task import task_class

log = logging.getLogger(__name__)

LOCK = ".lock"
CONFIG = "config.yaml"
RESULTS = "results.jsonl"
PARTIAL_RESULTS = "results.partial.jsonl"
METRICS = "metrics.json"
RECEIPT = "receipt.json"
PARTIAL_RECEIPT = "receipt.partial.json"
PROBE_RECORDS = "probes.jsonl"
PARTIAL_PROBE_RECORDS = "probes.partial.jsonl"
TRACE = "trace.json"
SUPERSEDED = "superseded"
_MODEL_ROLES = ("model", "tokenizer", "adapter")


def output_path(config: Config[Any], parent: str) -> Path:
    """Where `output.dir` points. It is refused if it is in use."""
    unique = Path(parent) / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    path = (unique if config.output.dir == "auto" else Path(config.output.dir)).absolute()
    _refuse_unusable(path)
    return path


def _refuse_unusable(path: Path) -> None:
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        # A lock or a draft left by a killed process holds nothing that was ever finished.
        if nearest == path and (
            not path.is_dir() or any(file.name != LOCK and not file.match(DRAFTS) for file in path.iterdir())
        ):
            raise refuse("output.dir", f"{path} is in use, and a run never overwrites; name a new folder, or `auto`")
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise refuse("output.dir", f"cannot write to {path}: {nearest} is not a writable folder")
    except OSError as error:
        raise refuse("output.dir", f"cannot use {path}: {error.strerror}") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this the only writer of a run's or a sweep's folder, until the block ends or the process dies."""
    # A soft lock that a killed job left on another node would bar the folder for good.
    lock = FileLock(folder / LOCK, fallback_to_soft=False)
    with writing(folder):
        try:
            lock.acquire(blocking=False)  # which creates the folder
        except Timeout as error:
            raise InputError(f"another process is still running in {folder}") from error
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            log.warning("the file system of %s has no locks, so nothing keeps a second process out of it", folder)
    try:
        yield
    finally:
        lock.release()
        # Deleting a lock's file can let two processes in. Both would find a complete run, and write nothing.
        with suppress(InputError, OSError):
            StoredRun(folder)
            (folder / LOCK).unlink()


@contextmanager
def locked_empty(folder: Path) -> Iterator[None]:
    """Another process may have taken the folder since `output_path` looked at it."""
    with locked(folder):
        _refuse_unusable(folder)
        yield


def probes_sha256(folder: Path) -> str | None:
    files = [folder / PROBE_RECORDS, *probe_tensor_files(folder), folder / PROBE_MEANS]
    return joint_sha256(file_sha256(path) for path in files if path.is_file())


def joint_sha256(digests: Iterable[str]) -> str | None:
    return hashlib.sha256(joined.encode()).hexdigest() if (joined := "".join(digests)) else None


def completed(receipt: Receipt, folder: Path) -> Receipt:
    digests = {"results_sha256": file_sha256(folder / RESULTS), "metrics_sha256": file_sha256(folder / METRICS)}
    outputs = {name: file_sha256(folder / name) for name in receipt["outputs"]}
    further = {"probes_sha256": probes_sha256(folder), "outputs": outputs}
    return receipt | {"status": "complete", "finished": now(), **digests, **further}


def result_line(row: Row) -> bytes:
    return json.dumps(vars(row), ensure_ascii=False, allow_nan=False).encode() + b"\n"


def read_results(path: Path, kind: type[Row], version: int | None = None) -> Iterator[Any]:
    """Without a `version`, this release wrote it."""
    version = version or version_of(kind.FORMAT)
    with reading(path), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = kind(**upgraded(json.loads(line), kind.FORMAT, version, path))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path}, line {number} is damaged") from error
            yield row


class ResultsWriter:
    """Appends to the partial results of a locked folder."""

    def __init__(self, folder: Path, continues: bool) -> None:
        self._path = folder / PARTIAL_RESULTS
        with writing(self._path):
            self._file = self._path.open("ab" if continues else "xb", buffering=0)

    def append(self, row: Row) -> None:
        line = memoryview(result_line(row))
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]

    def publish(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())
            self.close()
            self._path.rename(self._path.with_name(RESULTS))

    def close(self) -> None:
        self._file.close()


class StoredRun:
    """The folder of a complete run, wherever it has been moved to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / RECEIPT).is_file():
            why = "its run did not finish" if (path / PARTIAL_RECEIPT).is_file() else "it is not a run folder"
            raise InputError(f"{path} has no {RECEIPT}: {why}")
        self.receipt = read_stored(path / RECEIPT, "receipt")
        if self.receipt["status"] != "complete":
            raise InputError(f"the run in {path} did not finish ({self.receipt['status']}: {self.receipt['error']})")

    @cached_property
    def config(self) -> Config[Any]:
        return load_config(self.path / CONFIG)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return read_stored(self.path / METRICS, "metrics")

    @property
    def scalar_metrics(self) -> dict[str, Any]:
        """Those that fit a cell of a table."""
        figures = self.metrics.items()
        return {name: value for name, value in figures if name != "format_version" and not isinstance(value, list)}

    @cached_property
    def _row_class(self) -> type[Row]:
        return task_class(self.config).row_class(self.config.task)

    def results(self) -> Iterator[Any]:
        return read_results(self.path / RESULTS, self._row_class, self.receipt["formats"].get("results"))

    @property
    def newer_fields(self) -> dict[str, Any]:
        """Those that its rows were stored without, and the values that they get."""
        return upgraded({}, self._row_class.FORMAT, self.receipt["formats"].get("results", 1), self.path / RESULTS)

    def locate(self, path: str) -> str:
        """Where a path in its config or its receipt leads now."""
        return path if Path(path).exists() else follow_move(path, self._origin, self.path.resolve())

    @cached_property
    def _origin(self) -> Path:
        return Path(saved_tree(self.path / CONFIG)["output"]["dir"])

    def located_files(self) -> list[File]:
        return [file | {"path": self.locate(file["path"])} for file in self.receipt["files"]]

    def changed_model_files(self, roles: dict[Path, str], models: ModelCache) -> list[str]:
        own = (self.receipt["files"], described_files(roles, models))
        return file_changes(*([file for file in files if file["role"] in _MODEL_ROLES] for files in own))

    def has_edited_results(self) -> bool:
        with reading(path := self.path / RESULTS):
            return bool(file_sha256(path) != self.receipt["results_sha256"])

    def refuse_other_inputs(self, files: Iterable[Path]) -> None:
        digests = {file["sha256"] for file in self.receipt["files"] if file["role"] == "input"}
        if changed := [path for path in files if file_sha256(path) not in digests]:
            raise InputError(f"{changed[0]} has changed since the run in {self.path}")

    def edited_files(self) -> list[str]:
        """Those of the folder's own files that no longer match the receipt."""
        digests: dict[str, tuple[str | None, str | None]] = {
            CONFIG: (config_sha256(saved_tree(self.path / CONFIG)), self.receipt["config_sha256"]),
            RESULTS: (file_sha256(self.path / RESULTS), self.receipt["results_sha256"]),
            METRICS: (file_sha256(self.path / METRICS), self.receipt["metrics_sha256"]),
            f"{PROBE_TENSORS}*": (probes_sha256(self.path), self.receipt["probes_sha256"]),
        }
        for name, digest in self.receipt["outputs"].items():
            path = self.path / inside_name(name, self.path / RECEIPT)
            digests[name] = file_sha256(path) if path.is_file() else None, digest
        return [name for name, (now, then) in digests.items() if now != then]


def open_moved(path: Path) -> StoredRun:
    """For a task that loads another run's model, which may have moved along with that run."""
    run = StoredRun(path)
    run.config = relocated(run.config, run.locate)
    return run


def refuse_to_replace(target: Path, folder: Path, runs: Sequence[StoredRun]) -> None:
    """A file that a command is told to write may replace an earlier one, but no evidence and no input."""
    own = [folder / name for name in ("summary.csv", "summary.jsonl")]
    for run in runs if target.exists() else ():
        own += [run.path / name for name in (RESULTS, PROBE_RECORDS, *run.receipt["outputs"])]
        own += [Path(file["path"]) for file in run.located_files()]
    if target.exists() and any(path.exists() and path.samefile(target) for path in own):
        raise InputError(f"{target} is a result or an input of {folder}, and would be lost; name another file")
