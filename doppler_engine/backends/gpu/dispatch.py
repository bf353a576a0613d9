"""A step's buffers and dispatches, described without a device."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from doppler_engine.arrays import round_up
from doppler_engine.backends.arithmetic import CHUNK
from doppler_engine.backends.gpu.shaders import Shader
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.graph.parts import Axis


def padded(width: int) -> int:
    """Kernels read a chunk of columns at a time, so every row is padded to whole ones."""
    return round_up(width, CHUNK)


@dataclass(frozen=True)
class BufferSpec:
    """A GPU buffer to allocate. Specs with equal keys share one. `advice` says which settings shrink it."""

    key: Hashable
    role: Literal["weights", "adapters", "cache", "working"]
    size: int
    label: str = field(compare=False)
    advice: str = field(compare=False)
    content: Callable[[], Iterable[NDArray[Any]]] | None = field(compare=False)


def working_buffer(label: str, size: int, advice: str) -> BufferSpec:
    return BufferSpec(label, "working", size, label, advice, None)


class StepShape(NamedTuple):
    """All that decides which dispatches a step runs, and on how many workgroups."""

    tokens: int
    outputs: int
    draws: int = 0  # the first outputs; the others are scored
    lone_tokens: int = 0  # the first tokens, which attend one by one; the others attend in tiles
    query_tiles: int = 0
    key_splits: int = 0
    spans: int = 0
    is_random: bool = False
    has_top_k: bool = False
    has_top_p: bool = False

    def rows(self, axis: Axis) -> int:
        return self.tokens if axis == "tokens" else self.outputs


@dataclass(frozen=True)
class Dispatch:
    """One kernel launch. `workgroups` returns 0 for a step that skips it."""

    label: str
    shader: Shader
    buffers: dict[str, BufferSpec]
    workgroups: Callable[[StepShape], int]
    flops: Callable[[StepShape], float] = lambda shape: 0.0
    weight_share: float = 0.0  # how much of its weights one token reads
    matrix: MatrixFacts | None = None  # for a matmul, the facts that selected its tiling rule
