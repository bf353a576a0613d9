"""An architecture, stated in full. A layer is a mixer and an FFN."""

from dataclasses import dataclass

from doppler_engine.models.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    bias: bool
    rope: Rope


@dataclass(frozen=True)
class GatedFfnSpec:
    width: int
    bias: bool


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    ffn: GatedFfnSpec


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int
    norm_eps: float
    tied_head: bool
    layers: tuple[LayerSpec, ...]
