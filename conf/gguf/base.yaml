# What most architectures share. A file's mappings add to those that it extends, where null removes an entry.
extends: null
# The file's general.architecture, and a key that must be set in it where two families share that name.
name: null
only_with: null

# Values of config.json. Those that begin with _ are only for the rules.
constants:
  rope_parameters: {rope_theta: 10000.0}
# Values of config.json, and the key of each after the architecture's name.
settings:
  num_hidden_layers: block_count
  hidden_size: embedding_length
  intermediate_size: feed_forward_length
  num_attention_heads: attention.head_count
  max_position_embeddings: context_length
  rms_norm_eps: attention.layer_norm_rms_epsilon
optional_settings:
  num_key_value_heads: attention.head_count_kv
  head_dim: attention.key_length
# Values of config.json that say whether there is a certain tensor.
tensor_flags: {}
# What works out the rest, from artifacts/gguf/settings.py.
rules: [rope]
# Keys that leave inference as it is. Any other that is not zero is refused.
harmless: [vocab_size, rope.scaling.finetuned]
# Tokens that end a text or a turn, where the vocabulary has them.
stop_tokens: []

# GGUF's name, then Transformers' name and any steps from artifacts/gguf/tensors.py. Both may go on with .weight or .bias.
# `a + b` joins two tensors, `consecutive` or `alternating`. `a#2` reads a tensor a second time.
tensors:
  token_embd: model.embed_tokens
  output_norm: model.norm
  output: lm_head
layer_prefix: model.layers
layer_tensors:
  attn_norm: input_layernorm
  attn_q: self_attn.q_proj
  attn_k: self_attn.k_proj
  attn_v: self_attn.v_proj
  attn_output: self_attn.o_proj
  attn_q_norm: self_attn.q_norm
  attn_k_norm: self_attn.k_norm
  ffn_norm: post_attention_layernorm
  ffn_gate: mlp.gate_proj
  ffn_up: mlp.up_proj
  ffn_down: mlp.down_proj
