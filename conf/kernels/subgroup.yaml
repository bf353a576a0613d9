# For GPUs with subgroup operations and 32 KiB of workgroup memory. Tuned on an NVIDIA H100.
name: wgsl
requires: [subgroup]
row_lanes:
  - {when: [inputs >= 4096], lanes: 128}
  - {when: [], lanes: 64}
row_product:
  - {when: [tokens == 1], variant: subgroup, tokens: 1, rows: 2, unroll: 4}
  - {when: [tokens <= 4], variant: subgroup, tokens: 4, rows: 4, unroll: 2}
  - {when: [], variant: shared, tokens: 8, rows: 4, unroll: 1}
tiled_product:
  - {when: [tokens <= 128], tokens: 32, rows: 32, depth: 32, thread_tokens: 4, thread_rows: 2}
  - {when: [outputs <= 4096], tokens: 64, rows: 64, depth: 16, thread_tokens: 8, thread_rows: 4}
  - {when: [], tokens: 128, rows: 128, depth: 16, thread_tokens: 8, thread_rows: 8}
decode_attention: {keys: 64, heads: 4}
prefill_attention: {queries: 32, keys: 32}
sampling_slice: 2048
