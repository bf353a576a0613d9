"""Writing and reading the files that we store. A file under its final name is always whole."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.schema import find_faults
from doppler_engine.errors import InputError, RunError
from doppler_engine.textfile import read_json_object

Json = dict[str, Any]
DRAFTS = ".*.tmp"


class Format(NamedTuple):
    schema: str | None
    upgrades: tuple[Callable[[Json], Json], ...] = ()  # from version 1 to 2, and so on; only ever appended to


def _result_1_to_2(row: Json) -> Json:
    """Only structured results had the fields of reasoning."""
    added = {"stop_token_id": None, "stop_logprob": None, "answer": row.get("text")}
    added |= {"tool_calls": None, "tool_call_error": None}
    return {"reasoning": None, "reasoning_finish_reason": None} | row | added


def _receipt_1_to_2(receipt: Json) -> Json:
    arithmetic = {"name": "float32", "version": 0, "same_bits_on": "this device", "float32_matrices": None}
    return {"arithmetic": arithmetic} | receipt


def _probe_tensors_1_to_2(about: Json) -> Json:
    return about | {"prompt_length": None, "generated_from": None, "tensors": {}}


# Every kind of stored file but configs, which conf/migrations.yaml covers. A receipt states its results' version.
FORMATS = {
    "receipt": Format("receipt.json", (_receipt_1_to_2,)),
    "metrics": Format("metrics.json"),
    "sweep": Format("sweep.json"),
    "training_checkpoint": Format("training_checkpoint.json"),
    "pack": Format("pack.json"),
    "diagnostics": Format(None),
    "probe_tensors": Format(None, (_probe_tensors_1_to_2,)),
    "row": Format(None),
    "evaluation": Format(None),
    "result": Format(None, (_result_1_to_2,)),
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends well."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")
    with writing(path):
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def version_of(kind: str) -> int:
    return len(FORMATS[kind].upgrades) + 1


def upgraded(content: Json, kind: str, version: int, path: Path) -> Json:
    if version > (current := version_of(kind)):
        raise InputError(
            f"{path} has format {version}, which is newer than this release's {current}; upgrade doppler-engine"
        )
    for upgrade in FORMATS[kind].upgrades[version - 1 :]:
        content = upgrade(content)
    return content


def read_stored(path: Path, kind: str) -> Json:
    return checked_stored(read_json_object(path), path, kind)


def checked_stored(content: Json, path: Path, kind: str) -> Json:
    """For a file that states its own `format_version`."""
    if type(version := content.get("format_version")) is int and version > 0:
        content = upgraded(content, kind, version, path) | {"format_version": version_of(kind)}
    if (schema := FORMATS[kind].schema) and (faults := find_faults(content, schema)):
        raise InputError(f"{path} is damaged: {faults[0].key} {faults[0].problem}")
    return content


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(root, "doppler-engine", name).absolute()
