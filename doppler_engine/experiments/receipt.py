"""receipt.json: the digests, versions, device and decisions behind a run's results."""

import platform
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from doppler_engine.artifacts.digests import Digests, file_sha256
from doppler_engine.config.root import Config
from doppler_engine.config.save import config_sha256
from doppler_engine.experiments.store import (
    DIAGNOSTICS_VERSION,
    METRICS,
    METRICS_VERSION,
    RECEIPT_VERSION,
    RESULTS,
    RESULTS_VERSION,
    probes_sha256,
)
from doppler_engine.tasks.task import Loaded, Task
from doppler_engine.version import __version__

Receipt = dict[str, Any]


def described_files(roles: dict[Path, str], digests: Digests) -> list[dict[str, Any]]:
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(digests.of, roles))
    return [
        {"role": role, "path": str(path), "bytes": path.stat().st_size, "sha256": digest}
        for (path, role), digest in zip(roles.items(), sums, strict=True)
    ]


def open_receipt(requested: Config, task: Task, loaded: Loaded, files: list[dict[str, Any]]) -> Receipt:
    """Made when a run starts, so that its digests are of the files as they were read."""
    return {
        "format_version": RECEIPT_VERSION,
        "formats": {
            "config": task.config.schema_version,
            "results": RESULTS_VERSION,
            "metrics": METRICS_VERSION,
            "diagnostics": DIAGNOSTICS_VERSION,
        },
        "status": "running",
        "error": None,
        "started": _now(),
        "finished": None,
        "config_sha256": config_sha256(task.config),
        "requested_sha256": config_sha256(requested),
        "results_sha256": None,
        "metrics_sha256": None,
        "probes_sha256": None,
        "outputs": dict.fromkeys(task.outputs, ""),
        "files": files,
        "kernels": dict(sorted(loaded.kernel_digests.items())),
        "packages": _packages(),
        "device": {"name": loaded.device.name, "driver": loaded.device.driver, "platform": platform.platform()},
        "decisions": task.decisions.made,
    }


def completed(receipt: Receipt, folder: Path) -> Receipt:
    digests = {"results_sha256": file_sha256(folder / RESULTS), "metrics_sha256": file_sha256(folder / METRICS)}
    outputs = {name: file_sha256(folder / name) for name in receipt["outputs"]}
    further = {"probes_sha256": probes_sha256(folder), "outputs": outputs}
    return receipt | {"status": "complete", "finished": _now(), **digests, **further}


def broken_off(receipt: Receipt, status: Literal["failed", "interrupted"], error: str) -> Receipt:
    return receipt | {"status": status, "error": error, "finished": _now()}


@cache
def _packages() -> dict[str, str]:
    names = ("gguf", "jinja2", "jsonschema", "llguidance", "numpy", "sentencepiece", "tokenizers", "wgpu")
    versions = {name: metadata.version(name) for name in names}
    return {"python": platform.python_version(), "doppler-engine": __version__, **versions}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
