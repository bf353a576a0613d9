# The shape of Granite 4.0 H Micro, as its config.json would give it: 36 layers of Mamba-2 and 4 of attention.
model_type: granitemoehybrid
num_hidden_layers: 40
layer_types: [
  mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
  mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
  mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
  mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
]
hidden_size: 2048
num_attention_heads: 32
num_key_value_heads: 8
intermediate_size: 8192
shared_intermediate_size: 8192
num_local_experts: 0
num_experts_per_tok: 0
mamba_n_heads: 64
mamba_d_head: 64
mamba_d_state: 128
position_embedding_type: nope
vocab_size: 100352
tie_word_embeddings: true
max_position_embeddings: 131072
rms_norm_eps: 1.0e-5
embedding_multiplier: 12.0
attention_multiplier: 0.015625
residual_multiplier: 0.22
logits_scaling: 8.0
