# What `auto` may choose for scheduler.max_batch, scheduler.prefill_chunk and kv_cache.num_pages. None changes a result.

# By device, and on a GPU by arithmetic. A batch is a power of two, and a chunk the first that holds all prompts, or else
# the last. Throughput on an H100 rises up to these. There are few chunks, since each compiles its own shaders.
# `share` is of the memory that is free once the weights are loaded.
devices:
  host: {max_batch: 32, chunks: [512], share: 0.5}
  float32: {max_batch: 256, chunks: [256, 1024], share: 0.8}
  int8: {max_batch: 256, chunks: [256, 1024], share: 0.8}
  bfloat16: {max_batch: 256, chunks: [256, 1024, 4096], share: 0.8}
# A chunk is halved down to this where a buffer would exceed a binding.
least_chunk: 16
# WebGPU cannot tell what is free. The cache and the working buffers then get the larger of these.
unknown_memory: {bytes: 2147483648, share_of_weights: 0.5}
least_cache_tokens: 512
# The cache is enlarged for the prefix cache's sake up to this many tokens.
kept_tokens: 16384
# Page tables and attention's partial sums are made for sequences of this many tokens, doubled as often as a job needs.
least_positions: 8192
# An Engine or a server starts with a chunk for this many tokens, and keeps pages for each sequence's next tokens.
unknown_prompt_tokens: 1024
tokens_ahead: 256
# An ensemble's models have one batch size, which cannot grow.
ensemble_batch: 32

# `auto` in task=score, where kv_cache.max_seq_len allows. These do change results.
score: {window: 1024, stride: 512}
