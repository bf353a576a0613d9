# The shape of LFM2-1.2B, as its config.json would give it.
model_type: lfm2
num_hidden_layers: 16
full_attn_idxs: [2, 5, 8, 10, 12, 14]
hidden_size: 2048
num_attention_heads: 32
num_key_value_heads: 8
block_ff_dim: 12288
vocab_size: 65536
