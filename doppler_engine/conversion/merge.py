"""Merging LoRA adapters into the matrices that they adapt."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.manifest import is_transposed
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.config.sections import ModelConfig
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.tokenizer import chat_template_text

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Merged(Tensor):
    """base + left @ right, in float32."""

    base: Tensor
    left: Floats
    right: Floats

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        # With so few bits every sum is exact in float64, so the bytes do not depend on the order that BLAS takes.
        bits = (53 - (len(self.right) - 1).bit_length()) // 2
        update = _shortened(self.left[start:stop], bits, 1) @ _shortened(self.right, bits, 0)
        return np.asarray(self.base.widened(start, stop) + update, np.float32)


def _shortened(matrix: Floats, bits: int, axis: int) -> NDArray[np.float64]:
    """Rounded to `bits` bits of the largest value along the axis."""
    shifts = bits - np.frexp(np.abs(matrix).max(axis=axis, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(matrix.astype(np.float64), shifts)), -shifts))


def merged(
    tensors: dict[str, Tensor], adapters: AdapterSet, graph: Graph, model: ModelConfig, source: Checkpoint
) -> dict[str, Tensor]:
    if not (adaptation := adapters.choose(None)):
        return tensors
    adapters.check(graph, model.source, AdapterSet({}))
    for name, own in () if model.chat_template else adapters.templates():
        if own.source.strip() != (chat_template_text(model, source) or "").strip():
            log.warning(
                "the adapter %s has another chat template, in %s; model.chat_template chooses it", name, own.file
            )
    tensors, model_type = dict(tensors), str(source.json("config.json").get("model_type"))
    for module, (a, b) in adaptation.of_modules(graph).items():
        base = tensors[name := f"{module}.weight"]
        left, right = (a.T, b.T) if is_transposed(name, model_type) else (b, a)
        tensors[name] = Merged(name, base.shape, "f32", base, left, right)
    return tensors
