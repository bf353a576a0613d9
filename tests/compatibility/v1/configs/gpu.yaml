schema_version: 1
seed: 0
task:
  name: generate
  prompts:
  - What is the capital of France, and what is it known for?
  chat: true
  samples: 1
  chat_date: auto
  match: null
  shard: null
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: auto
  quantize: null
  verify: true
  tokenizer: null
  chat_template: null
  ignore_settings: []
adapters:
- source: owner/adapter
  scale: 0.5
backend:
  name: wgpu
  adapter: auto
  encoding: direct
  max_submit_gflop: 100.0
  max_binding_bytes: null
  max_workgroups: null
kernels:
  name: wgsl
  requires: []
  row_lanes:
  - when: []
    lanes: 64
  row_product:
  - when:
    - tokens == 1
    variant: shared
    tokens: 1
    rows: 4
    unroll: 2
  - when:
    - tokens <= 4
    variant: shared
    tokens: 4
    rows: 4
    unroll: 1
  - when: []
    variant: shared
    tokens: 8
    rows: 4
    unroll: 1
  tiled_product:
  - when:
    - tokens <= 128
    tokens: 32
    rows: 32
    depth: 16
    thread_tokens: 4
    thread_rows: 4
  - when: []
    tokens: 64
    rows: 64
    depth: 16
    thread_tokens: 4
    thread_rows: 4
  decode_attention:
    keys: 64
    heads: 4
  prefill_attention:
    queries: 32
    keys: 32
  sampling_slice: 2048
sampling:
  max_tokens: 128
  temperature: 0.0
  top_k: null
  top_p: null
  min_p: null
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
  logit_bias: {}
  stop: []
  stop_token_ids: auto
  top_logprobs: 0
kv_cache:
  name: tiered
  max_seq_len: 8192
  dtype: f16
  page_size: 16
  num_pages: 1024
  prefix_cache: true
  tiering:
    hot_window: 64
    compression:
      keys: int8
      values: int8
    gating:
      mode: force_on
      min_alu_bw_ratio: null
      alu_bw_ratio: auto
scheduler:
  max_batch: 32
  prefill_chunk: 512
  run_ahead: 4
speculative:
  name: draft
  num_draft_tokens: 3
  temperature: 0.0
  tree_draft: false
  max_rejection_retries: 0
  draft:
    source: owner/draft
    revision: auto
    quantize: null
    ignore_settings: []
diagnostics:
  probes: []
  trace: null
  finiteness_guard: false
output:
  dir: auto
