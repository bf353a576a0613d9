# The most bytes that `doppler convert` puts in one shard.
shard_bytes: 67108864
