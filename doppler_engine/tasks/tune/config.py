"""The views of task=tune."""

from dataclasses import dataclass
from typing import Literal

from doppler_engine.config.sections import DecodeAttentionConfig, PrefillAttentionConfig, RowTileConfig, TileConfig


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
    row_band_bytes: tuple[int, ...]
    tile_tokens: tuple[int, ...]
    tile_rows: tuple[int, ...]


@dataclass(frozen=True)
class TuneConfig:
    name: Literal["tune"]
    prompt_tokens: tuple[int, ...]
    sequences: tuple[int, ...]
    context: int
    repeats: int
    warmup_seconds: float
    min_gain: float
    wgsl: WgslCandidatesConfig
    numpy: CpuCandidatesConfig
