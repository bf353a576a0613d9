# The shape of the text model of Qwen3.5-0.8B, as its config.json would give it.
model_type: qwen3_5_text
num_hidden_layers: 24
hidden_size: 1024
num_attention_heads: 8
num_key_value_heads: 2
head_dim: 256
intermediate_size: 3584
linear_num_key_heads: 16
linear_num_value_heads: 16
vocab_size: 248320
tie_word_embeddings: true
max_position_embeddings: 262144
rope_theta: 10000000.0
