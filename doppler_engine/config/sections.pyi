# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

@dataclass(frozen=True)
class ModelConfig:
    source: str
    revision: str | None
    quantize: Literal["q8_0", "q4_k", "q4_k_m"] | None
    verify: bool
    tokenizer: str | None
    chat_template: str | None
    rope_factors: Literal["short", "long"]
    ignore_settings: tuple[str, ...]

@dataclass(frozen=True)
class AdapterConfig:
    source: str
    scale: float

@dataclass(frozen=True)
class ArithmeticConfig:
    name: Literal["float32", "int8", "bfloat16"]

@dataclass(frozen=True)
class AutoBackendConfig:
    name: Literal["auto"]

@dataclass(frozen=True)
class WgpuBackendConfig:
    name: Literal["wgpu"]
    adapter: str
    encoding: Literal["direct", "public"]
    max_submit_gflop: float
    max_binding_bytes: int | None
    max_workgroups: int | None

@dataclass(frozen=True)
class TensorRuleConfig:
    when: tuple[str, ...]
    tokens: int
    rows: int
    depth: int
    stages: int
    warp_tokens: int
    warp_rows: int
    fetch_warps: int

@dataclass(frozen=True)
class Int8TensorRuleConfig:
    when: tuple[str, ...]
    tokens: int
    rows: int
    warp_tokens: int
    warp_rows: int

@dataclass(frozen=True)
class CudaBackendConfig:
    name: Literal["cuda"]
    device: str
    overlap_tokens: int
    max_binding_bytes: int | None
    tensor_product: tuple[TensorRuleConfig, ...]
    int8_tensor_product: tuple[Int8TensorRuleConfig, ...]

@dataclass(frozen=True)
class CpuBackendConfig:
    name: Literal["numpy"]
    threads: int | Literal["auto"]

BackendConfig = AutoBackendConfig | WgpuBackendConfig | CudaBackendConfig | CpuBackendConfig

@dataclass(frozen=True)
class AutoKernelsConfig:
    name: Literal["auto"]

@dataclass(frozen=True)
class ProductRuleConfig:
    when: tuple[str, ...]
    kernel: Literal["row", "tiled"]

@dataclass(frozen=True)
class RowLanesRuleConfig:
    when: tuple[str, ...]
    lanes: int

@dataclass(frozen=True)
class RowRuleConfig:
    when: tuple[str, ...]
    tokens: int
    rows: int
    unroll: int

@dataclass(frozen=True)
class TiledRuleConfig:
    when: tuple[str, ...]
    tokens: int
    rows: int
    depth: int
    thread_tokens: int
    thread_rows: int

@dataclass(frozen=True)
class Int8RuleConfig:
    when: tuple[str, ...]
    tokens: int
    rows: int
    depth: int
    thread_tokens: int
    thread_rows: int

@dataclass(frozen=True)
class DecodeAttentionConfig:
    keys: int
    heads: int

@dataclass(frozen=True)
class PrefillAttentionConfig:
    queries: int
    keys: int

@dataclass(frozen=True)
class WgslKernelsConfig:
    name: Literal["wgsl"]
    requires: tuple[Literal["subgroup"], ...]
    fma: Literal["native", "software"]
    product: tuple[ProductRuleConfig, ...]
    row_lanes: tuple[RowLanesRuleConfig, ...]
    row_product: tuple[RowRuleConfig, ...]
    tiled_product: tuple[TiledRuleConfig, ...]
    int8_product: tuple[Int8RuleConfig, ...]
    decode_attention: DecodeAttentionConfig
    prefill_attention: PrefillAttentionConfig
    sampling_slice: int

@dataclass(frozen=True)
class NumpyKernelsConfig:
    name: Literal["numpy"]

@dataclass(frozen=True)
class CompiledKernelsConfig:
    name: Literal["compiled"]
    row_tile: int | Literal["auto"]
    tile_tokens: int

KernelsConfig = AutoKernelsConfig | WgslKernelsConfig | NumpyKernelsConfig | CompiledKernelsConfig

@dataclass(frozen=True)
class SamplingConfig:
    max_tokens: int | Literal["auto"]
    temperature: float | Literal["auto"]
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...] | Literal["auto"]
    top_logprobs: int
    reasoning_format: Literal["auto", "think", "channels"] | None
    max_reasoning_tokens: int | None
    tool_format: Literal["auto", "hermes", "apriel", "qwen_xml", "llama3", "mistral", "mistral_list", "granite", "gpt_oss"] | None

@dataclass(frozen=True)
class PagedCacheConfig:
    name: Literal["paged"]
    max_seq_len: int
    dtype: Literal["f16", "f32"]
    page_size: int
    num_pages: int | Literal["auto"]
    prefix_cache: bool

@dataclass(frozen=True)
class ContiguousCacheConfig:
    name: Literal["contiguous"]
    max_seq_len: int
    dtype: Literal["f16", "f32"]

@dataclass(frozen=True)
class CompressionConfig:
    keys: Literal["none", "int8", "int4"]
    values: Literal["none", "int8", "int4"]

@dataclass(frozen=True)
class GatingConfig:
    mode: Literal["force_on", "force_off", "auto"]
    min_alu_bw_ratio: float | None
    alu_bw_ratio: float | Literal["auto"] | None

@dataclass(frozen=True)
class TieringConfig:
    hot_window: int
    compression: CompressionConfig
    gating: GatingConfig

@dataclass(frozen=True)
class TieredCacheConfig:
    name: Literal["tiered"]
    max_seq_len: int
    dtype: Literal["f16", "f32"]
    page_size: int
    num_pages: int | Literal["auto"]
    prefix_cache: bool
    tiering: TieringConfig

KvCacheConfig = PagedCacheConfig | ContiguousCacheConfig | TieredCacheConfig

@dataclass(frozen=True)
class SchedulerConfig:
    max_batch: int | Literal["auto"]
    prefill_chunk: int | Literal["auto"]
    run_ahead: int

@dataclass(frozen=True)
class NoSpeculationConfig:
    name: Literal["none"]

@dataclass(frozen=True)
class NgramSpeculationConfig:
    name: Literal["ngram"]
    num_draft_tokens: int
    min_ngram: int
    max_ngram: int

@dataclass(frozen=True)
class DraftModelConfig:
    source: str
    revision: str | None
    quantize: Literal["q8_0", "q4_k", "q4_k_m"] | None
    ignore_settings: tuple[str, ...]

@dataclass(frozen=True)
class DraftSpeculationConfig:
    name: Literal["draft"]
    num_draft_tokens: int
    temperature: float
    tree_draft: bool
    max_rejection_retries: int
    draft: DraftModelConfig

SpeculativeConfig = NoSpeculationConfig | NgramSpeculationConfig | DraftSpeculationConfig

StageName = Literal["embed_out", "attn_input", "attn_normed", "q_proj", "k_proj", "v_proj", "q_rope", "k_rope", "attn_scores", "conv_in_proj", "linear_qkv_proj", "linear_z_proj", "linear_a_proj", "linear_b_proj", "conv_out", "linear_core_out", "attn_out", "o_proj", "post_attn", "ffn_normed", "ffn_in", "router_logits", "expert_ids", "expert_weights", "ffn_gate", "ffn_up", "ffn_act", "ffn_out", "layer_out", "pre_final_norm", "final_norm", "logits", "logits_final"]

PositionsChoice = tuple[int, ...] | Literal["prompt", "generated"] | None

@dataclass(frozen=True)
class HeadsConfig:
    heads: tuple[int, ...]

DimsChoice = tuple[int, ...] | HeadsConfig | None

@dataclass(frozen=True)
class MeanByConfig:
    mean_by: str | None

@dataclass(frozen=True)
class LensConfig:
    top_tokens: int
    token: int | str | None

@dataclass(frozen=True)
class ProbeConfig:
    id: str
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice
    save: Literal["records", "tensors"] | MeanByConfig | LensConfig

@dataclass(frozen=True)
class TraceConfig:
    max_steps: int

@dataclass(frozen=True)
class DiagnosticsConfig:
    probes: tuple[ProbeConfig, ...]
    trace: TraceConfig | None
    finiteness_guard: bool

@dataclass(frozen=True)
class OutputConfig:
    dir: str

@dataclass(frozen=True)
class SignerConfig:
    id: str
    public_key: str

@dataclass(frozen=True)
class HotSwapConfig:
    manifest: str | None
    trusted_signers: tuple[SignerConfig, ...]
    allow_unsigned_local: bool
    scale: float
    max_bytes: int
    timeout_seconds: float

@dataclass(frozen=True)
class ReasoningConfig:
    end: str
    max_tokens: int | None

@dataclass(frozen=True)
class ResponseFormatConfig:
    max_whitespace: int
    max_output_chars: int
    reasoning: ReasoningConfig | None

@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    api_key_file: str | None
    model_name: str
    max_body_bytes: int
    max_queue: int
    max_choices: int
    chat_max_tokens: int | Literal["auto"] | None
    max_top_logprobs: int
    max_schema_chars: int
    score_prompts: bool
    response_format: ResponseFormatConfig
    stall_seconds: float
    shutdown_seconds: float

@dataclass(frozen=True)
class ZeroOpConfig:
    op: Literal["zero"]
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice

@dataclass(frozen=True)
class ScaleOpConfig:
    op: Literal["scale"]
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice
    scale: float

@dataclass(frozen=True)
class PatchSourceConfig:
    run: str
    probe: str

@dataclass(frozen=True)
class MeanSourceConfig:
    run: str
    probe: str
    mean: bool | int | str
    minus: bool | int | str | None

@dataclass(frozen=True)
class AddOpConfig:
    op: Literal["add"]
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice
    source: str | PatchSourceConfig | MeanSourceConfig
    scale: float

@dataclass(frozen=True)
class ProjectOutOpConfig:
    op: Literal["project_out"]
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice
    source: str | PatchSourceConfig | MeanSourceConfig

@dataclass(frozen=True)
class ReplaceOpConfig:
    op: Literal["replace"]
    stage: StageName
    layers: tuple[int, ...] | None
    positions: PositionsChoice
    dims: DimsChoice
    source: str | PatchSourceConfig | MeanSourceConfig

InterventionConfig = ZeroOpConfig | ScaleOpConfig | AddOpConfig | ProjectOutOpConfig | ReplaceOpConfig

@dataclass(frozen=True)
class GridConfig:
    grid: Mapping[str, tuple[object, ...] | str]
    paired: Mapping[str, tuple[object, ...] | str]
    shards: int
    on_failure: Literal["continue", "stop"]

@dataclass(frozen=True)
class BasicLauncherConfig:
    name: Literal["basic"]

@dataclass(frozen=True)
class JoblibLauncherConfig:
    name: Literal["joblib"]
    workers: int

@dataclass(frozen=True)
class LocalSubmititLauncherConfig:
    name: Literal["submitit_local"]
    workers: int
    timeout_min: int

@dataclass(frozen=True)
class SlurmLauncherConfig:
    name: Literal["submitit_slurm"]
    workers: int
    timeout_min: int
    cpus_per_task: int
    gpus_per_node: int | None
    mem_gb: int
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None

LauncherConfig = BasicLauncherConfig | JoblibLauncherConfig | LocalSubmititLauncherConfig | SlurmLauncherConfig

@dataclass(frozen=True)
class GridSweeperConfig:
    name: Literal["grid"]

@dataclass(frozen=True)
class OptunaSweeperConfig:
    name: Literal["optuna"]
    metric: str
    direction: Literal["minimize", "maximize"]
    trials: int
    batch: int
    sampler: Literal["tpe", "random"]
    seed: int

@dataclass(frozen=True)
class SweepConfig:
    sweep: GridConfig
    launcher: LauncherConfig
    sweeper: GridSweeperConfig | OptunaSweeperConfig

@dataclass(frozen=True)
class ShardConfig:
    index: int
    count: int

@dataclass(frozen=True)
class DataConfig:
    source: str | tuple[str, ...] | None
    subset: str | None
    split: str | None
    revision: str | None
    where: str | None
    shuffle: bool | int
    limit: int | None
    id: str | None
