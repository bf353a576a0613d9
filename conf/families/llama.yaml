model_types: [llama]

# Where each value of the architecture stands in config.json, and what Transformers takes when it is absent.
settings:
  layers: {key: num_hidden_layers}
  hidden: {key: hidden_size}
  ffn: {key: intermediate_size}
  vocabulary: {key: vocab_size}
  heads: {key: num_attention_heads}
  kv_heads: {key: num_key_value_heads, absent: null}
  head_dim: {key: head_dim, absent: null}
  context: {key: max_position_embeddings, absent: 2048}
  norm_eps: {key: rms_norm_eps, absent: 1.0e-6}
  rope_theta: {key: rope_theta, absent: 10000.0}
  tied_head: {key: tie_word_embeddings, absent: false}
  attention_bias: {key: attention_bias, absent: false}
  ffn_bias: {key: mlp_bias, absent: false}

# Settings of which only these values are implemented.
only:
  hidden_act: [silu, swish]
  partial_rotary_factor: [1.0]
  is_causal: [true]

# Settings that leave inference as it is. Any other that is not null or false is refused.
harmless:
  - "_*"
  - "*_token_id"
  - "*version*"
  - "*dropout*"
  - "*dtype"
  - "unsloth*"
  - architectures
  - gradient_checkpointing
  - initializer_range
  - is_llama_config
  - max_length
  - max_sequence_length
  - model_type
  - pretraining_tp
  - tokenizer_class
  - transformers.js_config
  - use_cache

# Each is followed by .weight or .bias in the checkpoint.
tensors:
  embedding: model.embed_tokens
  final_norm: model.norm
  head: lm_head
  mixer_norm: model.layers.{layer}.input_layernorm
  query: model.layers.{layer}.self_attn.q_proj
  key: model.layers.{layer}.self_attn.k_proj
  value: model.layers.{layer}.self_attn.v_proj
  attention_out: model.layers.{layer}.self_attn.o_proj
  ffn_norm: model.layers.{layer}.post_attention_layernorm
  gate: model.layers.{layer}.mlp.gate_proj
  up: model.layers.{layer}.mlp.up_proj
  down: model.layers.{layer}.mlp.down_proj

# Old checkpoints store RoPE's frequencies, which follow from the settings.
derived_tensors: ["*.rotary_emb.inv_freq"]
