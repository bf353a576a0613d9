extends: _llama_like
name: gemma4
constants: {model_type: gemma4_text, _window_period: 6, _local_rope_theta: 10000.0}
settings:
  head_dim: attention.key_length_swa
  global_head_dim: attention.key_length
  sliding_window: attention.sliding_window
  hidden_size_per_layer_input: embedding_length_per_layer_input
optional_settings:
  head_dim: null
  num_kv_shared_layers: attention.shared_kv_layers
  final_logit_softcapping: final_logit_softcapping
  num_experts: expert_count
  top_k_experts: expert_used_count
  moe_intermediate_size: expert_feed_forward_length
tensor_flags: {enable_moe_block: blk.0.ffn_gate_inp.weight}
rules: [windows, gemma4_layers, local_rope]
stop_tokens: [<eos>, <turn|>, <|tool_response>]
tensors:
  per_layer_token_embd: model.embed_tokens_per_layer
  per_layer_model_proj: model.per_layer_model_projection
  per_layer_proj_norm: model.per_layer_projection_norm
layer_tensors:
  post_attention_norm: post_attention_layernorm
  ffn_norm: pre_feedforward_layernorm
  post_ffw_norm: post_feedforward_layernorm
  inp_gate: per_layer_input_gate
  proj: per_layer_projection
  post_norm: post_per_layer_input_norm
  layer_output_scale.weight: layer_scalar
  ffn_gate_inp: router.proj
  ffn_gate_inp.scale: router.scale
  ffn_down_exps.scale: router.per_expert_scale
  pre_ffw_norm_2: pre_feedforward_layernorm_2
  post_ffw_norm_1: post_feedforward_layernorm_1
  post_ffw_norm_2: post_feedforward_layernorm_2
  ffn_gate_exps: null
  ffn_up_exps: null
  ffn_down_exps: null
  ffn_gate_up_exps.weight: experts.gate_up_proj
  ffn_gate_exps.weight + ffn_up_exps.weight: [experts.gate_up_proj, consecutive]
  ffn_down_exps.weight: experts.down_proj
