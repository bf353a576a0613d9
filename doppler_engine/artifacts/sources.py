"""From the `model` section to a checkpoint."""

from pathlib import Path

from doppler_engine.artifacts.checkpoint import Checkpoint, FolderCheckpoint, HubCheckpoint
from doppler_engine.artifacts.random_checkpoint import PREFIX, RandomCheckpoint
from doppler_engine.config.views import Config, Model
from doppler_engine.errors import refuse


def checkpoint_key(config: Config) -> tuple[object, ...]:
    """Equal for configs that have the same weights."""
    return config.model.source, config.model.revision, config.seed if config.model.source.startswith(PREFIX) else None


def is_hub_id(source: str) -> bool:
    """Loading a config makes every path absolute, so what is still relative is a hub id."""
    return not Path(source).is_absolute() and not source.startswith(PREFIX)


def open_checkpoint(model: Model, seed: int) -> Checkpoint:
    if is_hub_id(model.source):
        if model.revision is None:
            raise refuse("model.revision", f"{model.source} is not a folder, and a hub id needs a revision or `auto`")
        return HubCheckpoint(model.source, "main" if model.revision == "auto" else model.revision)
    if model.revision not in (None, "auto"):
        raise refuse("model.revision", f"only a hub id has revisions; use null with {model.source}")
    if model.source.startswith(PREFIX):
        return RandomCheckpoint(model.source, seed)
    if not (folder := Path(model.source)).is_dir():
        raise refuse("model.source", f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    return FolderCheckpoint(model.source, None, folder)
