# The shape of Qwen3-0.6B, as its config.json would give it.
model_type: qwen3
num_hidden_layers: 28
hidden_size: 1024
num_attention_heads: 16
num_key_value_heads: 8
head_dim: 128
intermediate_size: 3072
vocab_size: 151936
tie_word_embeddings: true
max_position_embeddings: 40960
rope_theta: 1000000.0
rms_norm_eps: 1.0e-6
