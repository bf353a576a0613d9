# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.config.sections import DecodeAttentionConfig, PrefillAttentionConfig
from typing import Literal

@dataclass(frozen=True)
class RowTileConfig:
    tokens: int
    rows: int
    unroll: int

@dataclass(frozen=True)
class TileConfig:
    tokens: int
    rows: int
    depth: int
    thread_tokens: int
    thread_rows: int

@dataclass(frozen=True)
class WgslCandidatesConfig:
    row_lanes: tuple[int, ...]
    row_product: tuple[RowTileConfig, ...]
    tiled_product: tuple[TileConfig, ...]
    decode_attention: tuple[DecodeAttentionConfig, ...]
    prefill_attention: tuple[PrefillAttentionConfig, ...]

@dataclass(frozen=True)
class CpuCandidatesConfig:
    row_tile: tuple[int, ...]
    tile_tokens: tuple[int, ...]

@dataclass(frozen=True)
class TuneConfig(TaskConfig):
    name: Literal["tune"]
    prompt_tokens: tuple[int, ...]
    sequences: tuple[int, ...]
    context: int
    repeats: int
    warmup_seconds: float
    min_gain: float
    wgsl: WgslCandidatesConfig
    numpy: CpuCandidatesConfig
