# The shape of Llama 3.1 8B, as its config.json would give it.
model_type: llama
num_hidden_layers: 32
hidden_size: 4096
num_attention_heads: 32
num_key_value_heads: 8
intermediate_size: 14336
vocab_size: 128256
tie_word_embeddings: false
max_position_embeddings: 131072
rope_theta: 500000.0
rms_norm_eps: 1.0e-5
