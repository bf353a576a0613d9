"""receipt.json: the digests, versions, device and decisions behind a run's results, and how two of them differ."""

import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from doppler_engine.artifacts.stored_checkpoint import SMALL_FILES
from doppler_engine.backends.interface import TEMPLATES
from doppler_engine.config.load import config_sha256
from doppler_engine.config.migrate import VERSION
from doppler_engine.config.root import Config
from doppler_engine.engine.sizing import SIZE_KEYS
from doppler_engine.loading.conformance import THIS_DEVICE, arithmetic_record
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.storage import version_of
from doppler_engine.tasks.task import Loaded, Task
from doppler_engine.version import __version__

Receipt = dict[str, Any]
File = dict[str, Any]
IS_MISSING = "is missing"
_PACKAGES = ("gguf", "jinja2", "jsonschema", "llguidance", "numpy", "sentencepiece", "tokenizers", "wgpu")


def open_receipt(requested: Config[Any], task: Task[Any], loaded: Loaded) -> Receipt:
    """Made when a run starts, so that its digests are of the files as they were read."""
    return {
        "format_version": version_of("receipt"),
        "formats": {
            "config": task.config.schema_version,
            "results": version_of(task.row_class(task.config.task).FORMAT),
            "metrics": version_of("metrics"),
            "diagnostics": version_of("diagnostics"),
        },
        "status": "running",
        "error": None,
        "started": now(),
        "finished": None,
        "config_sha256": config_sha256(task.config),
        "requested_sha256": config_sha256(requested),
        "results_sha256": None,
        "metrics_sha256": None,
        "probes_sha256": None,
        "outputs": dict.fromkeys(task.outputs, ""),
        "files": described_files(loaded.files | dict.fromkeys(task.inputs, "input"), task.context.models),
        "kernels": dict(sorted(loaded.kernel_digests.items())),
        "packages": _packages(type(task).__module__.partition(".")[0]) | task.packages(task.config.task),
        "device": {"name": loaded.device.name, "driver": loaded.device.driver, "platform": platform.platform()},
        "arithmetic": arithmetic_record(task.config, loaded.device, loaded.graphs),
        "decisions": task.context.decisions.made,
    }


def broken_off(receipt: Receipt, error: BaseException) -> Receipt:
    status = "failed" if isinstance(error, Exception) else "interrupted"
    return receipt | {"status": status, "error": str(error) or type(error).__name__, "finished": now()}


def size_decisions(receipt: Receipt) -> list[dict[str, Any]]:
    return [decision for decision in receipt["decisions"] if decision["key"] in SIZE_KEYS]


def has_same_kernels(old: Receipt, new: Receipt) -> bool:
    """A GPU's kernels are specialised for sizes. Where `auto` chose those, only the templates must be the same."""
    if TEMPLATES in old["kernels"] and (size_decisions(old) or size_decisions(new)):
        return bool(old["kernels"][TEMPLATES] == new["kernels"].get(TEMPLATES))
    return bool(old["kernels"] == new["kernels"])


def earlier_release(receipt: Receipt) -> str | None:
    """The release that wrote it, if that had older formats. Its arithmetic may have differed too."""
    is_older = receipt["formats"].get("config", VERSION) < VERSION
    return f"doppler-engine {receipt['packages'].get('doppler-engine')}" if is_older else None


def promises_same_bits(old: Receipt, new: Receipt, has_same_settings: bool) -> bool:
    if old["arithmetic"] != new["arithmetic"]:
        return False
    same_device = all(old["device"][key] == new["device"][key] for key in ("name", "driver"))
    return new["arithmetic"]["same_bits_on"] != THIS_DEVICE or (same_device and has_same_settings)


@cache
def _packages(task_module: str) -> dict[str, str]:
    installed = metadata.packages_distributions().get(task_module, []) if task_module != "doppler_engine" else []
    versions = {name: metadata.version(name) for name in (*_PACKAGES, *installed)}
    return {"python": platform.python_version(), "doppler-engine": __version__, **versions}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def described_files(roles: dict[Path, str], models: ModelCache) -> list[File]:
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(models.digests.of, roles))
    return [
        {"role": role, "path": str(path), "bytes": path.stat().st_size, "sha256": digest}
        for (path, role), digest in zip(roles.items(), sums, strict=True)
    ]


def altered_files(files: Iterable[File], models: ModelCache) -> list[str]:
    """Those that are gone, or no longer have their digest."""
    changes = []
    for file in files:
        if not (path := Path(file["path"])).is_file():
            changes.append(f"{path} {IS_MISSING}")
        elif (digest := models.digests.of(path)) != file["sha256"]:
            changes.append(_changed(path, file["sha256"], digest))
    return changes


def changes_on_disk(files: list[File], models: ModelCache) -> list[str]:
    """Those of a run's files that are altered, and any that its checkpoint has gained."""
    recorded = {Path(file["path"]): file for file in files}
    folders = [path.parent for path, file in recorded.items() if (file["role"], path.name) == ("model", "config.json")]
    gained = [folder / name for folder in folders for name in SMALL_FILES if folder / name not in recorded]
    return altered_files(files, models) + [f"{path} is new" for path in gained if path.is_file()]


def file_changes(old: list[File], new: list[File]) -> list[str]:
    """Files are matched by role and name, or by content, so one that has only moved or been renamed is the same."""

    def by_name(files: list[File], others: list[File]) -> dict[tuple[str, str], File]:
        shared = {file["sha256"] for file in others}
        return {(file["role"], PurePath(file["path"]).name): file for file in files if file["sha256"] not in shared}

    before, after = by_name(old, new), by_name(new, old)
    lines = []
    for key, file in (before | after).items():
        if key in before and key in after:
            lines.append(_changed(file["path"], before[key]["sha256"], file["sha256"]))
        elif file["role"] != "draft":  # a draft model may come or go, since no result depends on it
            lines.append(f"{file['path']} is read only by the {'first' if key in before else 'second'} run")
    return lines


def _changed(path: object, old: str, new: str) -> str:
    return f"{path} changed (SHA-256 {old[:12]} -> {new[:12]})"
