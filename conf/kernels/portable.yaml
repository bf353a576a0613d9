# For any WebGPU device: no optional feature, 256 threads and 16 KiB of workgroup memory at most.
name: wgsl
requires: []
fma: native
product:
  - {when: [tokens <= 16], kernel: row}
  - {when: [], kernel: tiled}
row_lanes:
  - {when: [], lanes: 64}
row_product:
  - {when: [tokens == 1], tokens: 1, rows: 4, unroll: 2}
  - {when: [tokens <= 4], tokens: 4, rows: 4, unroll: 1}
  - {when: [], tokens: 8, rows: 4, unroll: 1}
tiled_product:
  - {when: [tokens <= 128], tokens: 32, rows: 32, depth: 16, thread_tokens: 4, thread_rows: 4}
  - {when: [], tokens: 64, rows: 64, depth: 16, thread_tokens: 4, thread_rows: 4}
int8_product:
  - {when: [tokens <= 128], tokens: 32, rows: 32, depth: 64, thread_tokens: 4, thread_rows: 4}
  - {when: [], tokens: 64, rows: 64, depth: 64, thread_tokens: 4, thread_rows: 4}
decode_attention: {keys: 64, heads: 4}
prefill_attention: {queries: 32, keys: 32}
sampling_slice: 2048
