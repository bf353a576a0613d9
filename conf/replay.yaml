# How far a log-probability may move when `doppler replay` runs on another device or release, by kv_cache.dtype.
# For a task without a KV cache, how far any number of its results may.
tolerance:
  f32: 2.0e-3
  f16: 5.0e-2
  no_cache: 1.0e-2
  no_model: 1.0e-5
