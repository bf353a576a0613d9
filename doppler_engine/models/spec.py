"""An architecture, stated in full. A layer is a mixer and an FFN. conf/families/_common.yaml describes each field."""

from dataclasses import dataclass
from typing import Literal

from doppler_engine.errors import InputError
from doppler_engine.graph.parts import Activation, ClampedSwiGlu
from doppler_engine.models.rope import RopeSpec


@dataclass(frozen=True)
class QueryGrowth:
    rate: float
    period: int


@dataclass(frozen=True)
class AttentionSpec:
    name: Literal["attention"]
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    out_bias: bool
    head_norms: bool
    projection_norms: bool
    value_norm: bool
    values_from_keys: bool
    cache_of: int | None
    query_growth: QueryGrowth | None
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
class LatentAttentionSpec:
    name: Literal["latent_attention"]
    heads: int
    query_rank: int | None
    rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    bias: bool
    norm_eps: float
    rope: RopeSpec
    scale: float


@dataclass(frozen=True)
class Mamba2Spec:
    name: Literal["mamba2"]
    heads: int
    head_dim: int
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool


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
class SigmoidRouterSpec:
    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True)
class ExpertsSpec:
    name: Literal["experts"]
    count: int
    chosen: int
    normalize: bool
    width: int
    bias: bool
    activation: Activation | ClampedSwiGlu
    sigmoid: SigmoidRouterSpec | None
    shared_width: int
    shared_gate: bool
    branch_norms: bool

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= self.count:
            raise InputError(f"config.json: a token cannot choose {self.chosen} of {self.count} experts")
        if not self.width:
            raise InputError("config.json gives no width for its experts")
        if self.sigmoid:
            groups, kept = self.sigmoid.groups, self.sigmoid.chosen_groups
            members, rest = divmod(self.count, groups)
            if rest or members < 2 or kept > groups or kept * members < self.chosen:
                raise InputError(
                    f"config.json: a token cannot choose {self.chosen} of {self.count} experts "
                    f"from {kept} of {groups} equal groups of two or more"
                )


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | LatentAttentionSpec | ShortConvSpec | DeltaNetSpec | Mamba2Spec
    ffn: DenseSpec | ExpertsSpec


@dataclass(frozen=True)
class NormSpec:
    eps: float
    gain_offset: float
    is_layer_norm: bool


@dataclass(frozen=True)
class LayerInputsSpec:
    width: int
    vocabulary: int
    activation: Activation


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int
    tied_head: bool
    embedding_scale: float
    learned_positions: bool
    norm: NormSpec
    pre_norms: bool
    post_norms: bool
    parallel_residual: bool
    layer_inputs: LayerInputsSpec | None
    layer_scales: bool
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    layers: tuple[LayerSpec, ...]
    long_context: int | None  # what `context` would be with LongRoPE's long factors, if it has the short ones

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The different windows of its attention layers. None stands for the whole sequence."""
        mixers = (layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec | LatentAttentionSpec))
        return tuple(dict.fromkeys(mixer.window if mixer.name == "attention" else None for mixer in mixers)) or (None,)

    @property
    def is_recurrent(self) -> bool:
        return any(not isinstance(layer.mixer, AttentionSpec | LatentAttentionSpec) for layer in self.layers)

    @property
    def untrainable_block(self) -> str | None:
        """The first block that training cannot differentiate."""
        blocks = (block.name for layer in self.layers for block in (layer.mixer, layer.ffn))
        return next((name for name in blocks if name not in ("attention", "dense")), None)
