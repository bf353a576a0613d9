# The most bytes that `doppler convert` puts in one shard. A safetensors file is larger if one tensor is.
shard_bytes:
  rdrr: 67108864
  safetensors: 5000000000
