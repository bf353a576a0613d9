"""Opening the checkpoint that the `model` section names, in any format."""

from pathlib import Path

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.folder import Folder, HubFolder
from doppler_engine.artifacts.gguf.checkpoint import GgufCheckpoint
from doppler_engine.artifacts.manifest import inside_name
from doppler_engine.artifacts.quantize import Quantizer
from doppler_engine.artifacts.random_checkpoint import PREFIX, RandomCheckpoint
from doppler_engine.artifacts.rdrr.checkpoint import RdrrCheckpoint
from doppler_engine.artifacts.rdrr.document import MANIFEST, read_document
from doppler_engine.artifacts.safetensors import SafetensorsCheckpoint
from doppler_engine.artifacts.stored_checkpoint import SMALL_FILES, StoredCheckpoint
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import InputError, refuse

_GGUF = ".gguf"
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")


def checkpoint_key(model: ModelConfig, seed: int) -> tuple[object, ...]:
    """A cache key, equal for configs that have the same weights."""
    return model.source, model.revision, model.quantize, model.verify, seed if model.source.startswith(PREFIX) else None


def is_hub_id(source: str) -> bool:
    """Loading a config makes every path absolute, so what is still relative is a hub id."""
    return not Path(source).is_absolute() and not source.startswith(PREFIX)


def open_checkpoint(model: ModelConfig, seed: int, digests: Digests) -> Checkpoint:
    checkpoint: Checkpoint
    if model.source.startswith(PREFIX):
        _refuse_revision(model)
        checkpoint = RandomCheckpoint(model.source, seed)
    else:
        checkpoint = open_stored(*locate(model), digests if model.verify else None)
    checkpoint.quantizer = model.quantize and Quantizer(checkpoint, model.quantize)
    return checkpoint


def locate(model: ModelConfig) -> tuple[Folder, str | None]:
    """The source's folder and, if the source is one file, its name there."""
    if model.source.startswith(PREFIX):
        raise refuse("model.source", f"{model.source} has no files")
    if is_hub_id(model.source):
        return _on_hub(model)
    _refuse_revision(model)
    if (path := Path(model.source)).is_dir():
        return Folder(model.source, None, path), None
    if not path.is_file():
        raise refuse("model.source", f"{path} does not exist")
    if path.suffix in _PICKLES:
        raise refuse("model.source", f"{path} is not GGUF; only that, safetensors and RDRR are read, never pickles")
    if path.suffix in (".json", ".safetensors"):
        raise refuse("model.source", f"{path} is only a part of a checkpoint; give its folder")
    return Folder(model.source, None, path.parent), path.name


def open_stored(folder: Folder, file: str | None, digests: Digests | None) -> StoredCheckpoint:
    stored = read_document(folder)
    if stored and file and all(listed.name != file for listed in stored.manifest.weights):
        stored = None  # a manifest beside a GGUF file may belong to another model
    if stored and stored.manifest.kind == "rdrr":
        return RdrrCheckpoint(folder, stored, digests)
    if stored and stored.manifest.kind == "gguf":
        file = stored.manifest.weights[0].name
    if file:
        return GgufCheckpoint(folder, stored, digests, file)
    if not stored and not folder.has("config.json"):
        files = sorted(path.name for path in folder.path.glob(f"*{_GGUF}")) or [f"NAME{_GGUF}"]
        raise InputError(
            f"{folder.source} has no config.json, which safetensors need, and no RDRR {MANIFEST}; "
            f"for GGUF, give the file, as in {folder.source}/{files[0]}"
        )
    return SafetensorsCheckpoint(folder, stored, digests)


def _on_hub(model: ModelConfig) -> tuple[Folder, str | None]:
    """Locates a hub id, which may continue with a folder or a GGUF file in the repository."""
    if model.revision is None:
        raise refuse("model.revision", f"{model.source} is not a folder, and a hub id needs a revision or `auto`")
    parts = model.source.rstrip("/").split("/")
    repository, inner = "/".join(parts[:2]), parts[2:]
    if inner:
        inside_name("/".join(inner), "model.source")
    elif repository.endswith(_GGUF):
        raise refuse("model.source", f"{model.source} does not exist; a file on the hub is owner/name/FILE{_GGUF}")
    file = inner.pop() if inner and inner[-1].endswith(_GGUF) else None
    revision = "main" if model.revision == "auto" else model.revision
    first = [MANIFEST, *(() if file else SMALL_FILES)]
    return HubFolder(model.source, repository, "/".join(inner), revision, first), file


def _refuse_revision(model: ModelConfig) -> None:
    if model.revision not in (None, "auto"):
        raise refuse("model.revision", f"only a hub id has revisions; use null with {model.source}")
