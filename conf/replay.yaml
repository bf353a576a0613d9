# How far a log-probability may move when `doppler replay` runs on another device, by kv_cache.dtype.
tolerance:
  f32: 2.0e-3
  f16: 5.0e-2
