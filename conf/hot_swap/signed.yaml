manifest: null
trusted_signers: []
allow_unsigned_local: false
scale: 1.0
max_bytes: 2147483648
timeout_seconds: 30.0
