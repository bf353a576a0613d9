"""receipt.json: the digests, versions, device and decisions behind a run's results."""

import hashlib
import json
import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from doppler_engine.config.tree import to_tree
from doppler_engine.config.views import Config
from doppler_engine.errors import InputError
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.version import __version__

Status = Literal["complete", "failed", "interrupted"]

RECEIPT_VERSION = 1
RESULTS_VERSION = 1
METRICS_VERSION = 1
_PACKAGES = ("jinja2", "numpy", "tokenizers", "wgpu")
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def config_sha256(config: Config) -> str:
    tree = to_tree(config)
    del tree["output"]
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class Receipt:
    """Made when a run starts, so that its digests are of the files as they were read."""

    def __init__(self, model: LoadedModel, input_files: Iterable[Path]) -> None:
        setup, plan = model.setup, model.plan
        roles = {
            path: "tokenizer" if path.name in _TOKENIZER_FILES else "model"
            for path in sorted(setup.checkpoint.files_read)
        }
        roles |= {
            Path(path): "tokenizer" for path in (setup.config.model.tokenizer, setup.config.model.chat_template) if path
        }
        roles |= dict.fromkeys(input_files, "input")
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_sha256, roles))
        self._fields = {
            "formats": {"config": setup.config.schema_version, "results": RESULTS_VERSION, "metrics": METRICS_VERSION},
            "started": _now(),
            "config_sha256": config_sha256(setup.config),
            "files": [
                {"role": role, "path": str(path), "bytes": path.stat().st_size, "sha256": digest}
                for (path, role), digest in zip(roles.items(), digests, strict=True)
            ],
            "kernels": dict(sorted(plan.kernel_digests.items())),
            "packages": {"python": platform.python_version(), "doppler-engine": __version__}
            | {name: metadata.version(name) for name in _PACKAGES},
            "device": {"name": plan.device.name, "driver": plan.device.driver, "platform": platform.platform()},
            "decisions": setup.decisions.made,
        }

    def closed(self, status: Status, error: str | None, results: Path | None) -> dict[str, Any]:
        return {
            "format_version": RECEIPT_VERSION,
            "status": status,
            "error": error,
            "finished": _now(),
            "results_sha256": file_sha256(results) if results else None,
            **self._fields,
        }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
