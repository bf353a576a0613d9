"""A checkpoint's tensors by their shapes alone, to tell a model's size and stages before its weights are downloaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.quantize import Quantizer
from doppler_engine.artifacts.safetensors import SafetensorsCheckpoint
from doppler_engine.artifacts.sources import is_hub_id
from doppler_engine.artifacts.tensor import STORAGE, Format, Tensor
from doppler_engine.config.sections import ModelConfig

_FORMATS: dict[object, Format] = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclass(frozen=True, eq=False)
class _Zeros(Tensor):
    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return np.zeros((stop - start, *self.shape[1:]), STORAGE[self.format])


class Outline(Checkpoint):
    """Has a tensor of zeros for whatever a model asks."""

    def __init__(self, whole: Checkpoint, format: Format) -> None:
        super().__init__(whole.source, whole.commit)
        self._whole, self._format = whole, format

    def text(self, name: str) -> str | None:
        return self._whole.text(name)

    def json(self, name: str) -> dict[str, Any]:
        return self._whole.json(name)

    def tensor_names(self) -> set[str]:
        return set()

    def _original(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _Zeros(name, shape, self._format)


def outlined(checkpoint: Checkpoint, model: ModelConfig) -> Checkpoint:
    """A stand-in for safetensors on the hub whose config.json states their type. Any other checkpoint, as it is."""
    settings = checkpoint.json("config.json")
    format = _FORMATS.get(settings.get("dtype", settings.get("torch_dtype")))
    is_plain = isinstance(checkpoint, SafetensorsCheckpoint) and "quantization_config" not in settings
    if not (format and is_plain and is_hub_id(model.source)):
        return checkpoint
    outline = Outline(checkpoint, format)
    outline.quantizer = model.quantize and Quantizer(outline, model.quantize)
    return outline
