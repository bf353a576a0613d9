# The shape of Granite 3.1 1B-A400M, as its config.json would give it.
model_type: granitemoe
num_hidden_layers: 24
hidden_size: 1024
num_attention_heads: 16
num_key_value_heads: 8
intermediate_size: 512
num_local_experts: 32
num_experts_per_tok: 8
vocab_size: 49155
tie_word_embeddings: true
max_position_embeddings: 131072
rope_theta: 1500000.0
embedding_multiplier: 12.0
attention_multiplier: 0.015625
residual_multiplier: 0.22
logits_scaling: 6.0
