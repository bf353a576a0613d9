# DeepSeek-V2 has this name too, and is refused for its softmax router.
extends: _llama_like
name: deepseek2
constants: {model_type: deepseek_v3, n_group: 1, topk_group: 1, norm_topk_prob: false, _yarn_multiplier_unit: 0.1}
settings:
  first_k_dense_replace: leading_dense_block_count
  kv_lora_rank: attention.kv_lora_rank
  qk_rope_head_dim: rope.dimension_count
  moe_intermediate_size: expert_feed_forward_length
  n_routed_experts: expert_count
  n_shared_experts: expert_shared_count
  num_experts_per_tok: expert_used_count
  routed_scaling_factor: expert_weights_scale
optional_settings:
  head_dim: null
  n_group: expert_group_count
  topk_group: expert_group_used_count
  norm_topk_prob: expert_weights_norm
rules: [latent_attention, yarn_multiplier]
layer_tensors:
  attn_q_a: self_attn.q_a_proj
  attn_q_a_norm: self_attn.q_a_layernorm
  attn_q_b: self_attn.q_b_proj
  attn_kv_a_mqa: self_attn.kv_a_proj_with_mqa
  attn_kv_a_norm: self_attn.kv_a_layernorm
  attn_kv_b: self_attn.kv_b_proj
  attn_k_b: [self_attn.k_b_proj, transposed_heads]
  attn_v_b: [self_attn.v_b_proj, heads]
  exp_probs_b.bias: mlp.gate.e_score_correction_bias
  ffn_gate_shexp: mlp.shared_experts.gate_proj
  ffn_up_shexp: mlp.shared_experts.up_proj
  ffn_down_shexp: mlp.shared_experts.down_proj
