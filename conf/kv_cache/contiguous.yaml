name: contiguous
max_seq_len: 2048
dtype: f16
