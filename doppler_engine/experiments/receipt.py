"""receipt.json: the digests, versions, device and decisions behind a run's results."""

import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from doppler_engine.artifacts.digests import Digests, file_sha256
from doppler_engine.artifacts.stored_checkpoint import OLDER_TOKENIZER_FILES, TOKENIZER_FILES
from doppler_engine.config.save import config_sha256
from doppler_engine.config.views import Config
from doppler_engine.experiments.folder import (
    DIAGNOSTICS_VERSION,
    METRICS,
    METRICS_VERSION,
    RECEIPT_VERSION,
    RESULTS,
    RESULTS_VERSION,
    probes_sha256,
)
from doppler_engine.runtime.checkpoint_text import given_files
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.setup import Setup
from doppler_engine.version import __version__

Receipt = dict[str, Any]

_TOKENIZER_FILES = {*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES}


def files_read(requested: Config, setup: Setup, input_files: Iterable[Path], digests: Digests) -> list[dict[str, Any]]:
    roles = dict.fromkeys(sorted(setup.draft.checkpoint.files_read) if setup.draft else (), "draft")
    roles |= {
        path: "tokenizer" if path.name in _TOKENIZER_FILES else "model" for path in sorted(setup.checkpoint.files_read)
    }
    roles |= dict.fromkeys(given_files(requested.model).values(), "tokenizer")
    roles |= dict.fromkeys(input_files, "input")
    with ThreadPoolExecutor() as pool:
        sums = list(pool.map(digests.of, roles))
    return [
        {"role": role, "path": str(path), "bytes": path.stat().st_size, "sha256": digest}
        for (path, role), digest in zip(roles.items(), sums, strict=True)
    ]


def open_receipt(requested: Config, model: LoadedModel, files: list[dict[str, Any]]) -> Receipt:
    """Made when a run starts, so that its digests are of the files as they were read."""
    setup, plan = model.setup, model.plan
    return {
        "format_version": RECEIPT_VERSION,
        "formats": {
            "config": setup.config.schema_version,
            "results": RESULTS_VERSION,
            "metrics": METRICS_VERSION,
            "diagnostics": DIAGNOSTICS_VERSION,
        },
        "status": "running",
        "error": None,
        "started": _now(),
        "finished": None,
        "config_sha256": config_sha256(setup.config),
        "requested_sha256": config_sha256(requested),
        "results_sha256": None,
        "metrics_sha256": None,
        "probes_sha256": None,
        "files": files,
        "kernels": dict(sorted(plan.kernel_digests.items())),
        "packages": _packages(),
        "device": {"name": plan.device.name, "driver": plan.device.driver, "platform": platform.platform()},
        "decisions": setup.decisions.made,
    }


def completed(receipt: Receipt, folder: Path) -> Receipt:
    digests = {"results_sha256": file_sha256(folder / RESULTS), "metrics_sha256": file_sha256(folder / METRICS)}
    return receipt | {"status": "complete", "finished": _now(), **digests, "probes_sha256": probes_sha256(folder)}


def broken_off(receipt: Receipt, status: Literal["failed", "interrupted"], error: str) -> Receipt:
    return receipt | {"status": status, "error": error, "finished": _now()}


@cache
def _packages() -> dict[str, str]:
    names = ("gguf", "jinja2", "jsonschema", "llguidance", "numpy", "sentencepiece", "tokenizers", "wgpu")
    versions = {name: metadata.version(name) for name in names}
    return {"python": platform.python_version(), "doppler-engine": __version__, **versions}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
