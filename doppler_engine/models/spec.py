"""An architecture, stated in full. A layer is a mixer and an FFN. conf/families/_common.yaml describes each field."""

from dataclasses import dataclass
from typing import Literal

from doppler_engine.errors import InputError
from doppler_engine.graph.parts import Activation, ClampedSwiGlu
from doppler_engine.models.rope import RopeSpec


@dataclass(frozen=True)
class AttentionSpec:
    name: Literal["attention"]
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    out_bias: bool
    head_norms: bool
    rope: RopeSpec | None
    scale: float
    cap: float | None
    window: int | None
    sinks: bool
    output_gate: bool

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise InputError(
                f"config.json: {self.heads} heads of width {self.head_dim} cannot share {self.kv_heads} key heads; "
                "the heads must divide evenly, and the width must be even"
            )


@dataclass(frozen=True)
class ShortConvSpec:
    name: Literal["short_conv"]
    taps: int
    bias: bool


@dataclass(frozen=True)
class DeltaNetSpec:
    name: Literal["delta_net"]
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise InputError(f"config.json: {self.value_heads} value heads cannot share {self.key_heads} key heads")


@dataclass(frozen=True)
class DenseSpec:
    name: Literal["dense"]
    width: int
    bias: bool
    is_gated: bool
    activation: Activation


@dataclass(frozen=True)
class ExpertsSpec:
    name: Literal["experts"]
    count: int
    chosen: int
    normalize: bool
    width: int
    bias: bool
    activation: Activation | ClampedSwiGlu

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise InputError(f"config.json: a token cannot choose {self.chosen} of {self.count} experts")


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | ShortConvSpec | DeltaNetSpec
    ffn: DenseSpec | ExpertsSpec


@dataclass(frozen=True)
class NormSpec:
    eps: float
    gain_offset: float
    is_layer_norm: bool


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int
    tied_head: bool
    embedding_scale: float
    learned_positions: bool
    norm: NormSpec
    sandwich_norms: bool
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    layers: tuple[LayerSpec, ...]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The different windows of its attention layers. None stands for the whole sequence."""
        mixers = (layer.mixer for layer in self.layers)
        return tuple(dict.fromkeys(mixer.window for mixer in mixers if mixer.name == "attention")) or (None,)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.mixer.name != "attention" for layer in self.layers)
