# How far a log-probability may move when `doppler replay` runs on another device, by kv_cache.dtype.
# For a task without a cache, how far any number of its results may.
tolerance:
  f32: 2.0e-3
  f16: 5.0e-2
  energy: 1.0e-5
  train: 1.0e-2
