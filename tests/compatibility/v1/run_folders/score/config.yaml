schema_version: 1
seed: 0
task:
  name: score
  prompts: /samples/texts.jsonl
  window: 64
  stride: 32
  reference: null
  shard: null
model:
  source: /samples/model
  revision: null
  quantize: null
  verify: true
  tokenizer: null
  chat_template: null
  ignore_settings: []
adapters: []
backend:
  name: numpy
  threads: 2
kernels:
  name: numpy
  row_tile: 4
  row_band_bytes: 786432
  tile_tokens: 64
  tile_rows: 384
kv_cache:
  name: paged
  max_seq_len: 128
  dtype: f32
  page_size: 16
  num_pages: 1024
  prefix_cache: true
scheduler:
  max_batch: 32
  prefill_chunk: 512
  run_ahead: 4
diagnostics:
  probes: []
  trace: null
  finiteness_guard: false
output:
  dir: /samples/run_folders/score
