"""What training leaves in a run folder: the adapter, and a checkpoint to resume from."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.adapters import peft
from doppler_engine.artifacts.adapters.sources import TRAINED_FOLDER
from doppler_engine.errors import InputError
from doppler_engine.graph.lora import Slot
from doppler_engine.storage import checked_stored, version_of, write_bytes, writing

# The config comes last: without it, the folder is no adapter.
_ADAPTER_FILES = (peft.WEIGHTS, peft.CONFIG)
ADAPTER = tuple(f"{TRAINED_FOLDER}/{name}" for name in _ADAPTER_FILES)
CHECKPOINT = "checkpoint.safetensors"
SAVED: tuple[Slot, ...] = ("parameters", "means", "squares")
# The package writes several keys in a random order, so there is only one.
_KEY = "doppler"


def write_adapter(folder: Path, contents: Mapping[str, bytes]) -> None:
    with writing(adapter := folder / TRAINED_FOLDER):
        adapter.mkdir(exist_ok=True)
    for name in _ADAPTER_FILES:
        write_bytes(adapter / name, contents[name])


class TrainingCheckpoint(NamedTuple):
    """The adapter and the optimiser's state after some step."""

    step: int
    slots: dict[Slot, Floats]

    def sha256(self) -> str:
        return hashlib.sha256(b"".join(self.slots[slot].data for slot in SAVED)).hexdigest()


def write_checkpoint(folder: Path, checkpoint: TrainingCheckpoint) -> None:
    facts = {
        "format_version": version_of("training_checkpoint"),
        "step": checkpoint.step,
        "sha256": checkpoint.sha256(),
    }
    tensors = {str(slot): values for slot, values in checkpoint.slots.items()}
    write_bytes(folder / CHECKPOINT, save(tensors, {_KEY: json.dumps(facts)}))


def resumable_checkpoint(folder: Path, finished: int, parameters: int) -> TrainingCheckpoint | None:
    """One that is ahead of the `finished` steps, or of an attempt at other work, is removed."""
    if (path := folder / CHECKPOINT).is_file():
        if finished and (saved := _read_checkpoint(path, parameters)).step <= finished:
            return saved
        with writing(path):
            path.unlink()
    return None


def _read_checkpoint(path: Path, parameters: int) -> TrainingCheckpoint:
    cure = "delete it to resume from the first step"
    try:
        with safe_open(path, framework="numpy") as file:
            facts = checked_stored(dict(json.loads(file.metadata()[_KEY])), path, "training_checkpoint")
            checkpoint = TrainingCheckpoint(facts["step"], {slot: file.get_tensor(slot) for slot in SAVED})
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}); {cure}") from error
    if checkpoint.sha256() != facts["sha256"] or any(each.shape != (parameters,) for each in checkpoint.slots.values()):
        raise InputError(f"{path} is damaged, or of another run; {cure}")
    return checkpoint
