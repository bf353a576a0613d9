# What does a compressed cache cost in perplexity?  doppler sweep experiment=cache_compression
defaults: [base, task: score, kv_cache: tiered]

task:
  prompts: data/story.txt
  window: 256
  stride: 192
sweep:
  paired:
    kv_cache.tiering.compression.keys: [none, int8, int8, int4]
    kv_cache.tiering.compression.values: [none, int8, int4, int4]
