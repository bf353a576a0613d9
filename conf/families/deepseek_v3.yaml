extends: _llama_like

settings:
  max_position_embeddings: {kind: count, absent: 4096}
  attention_bias: {kind: flag, absent: false}
  q_lora_rank: {kind: count, absent: 1536, nullable: true}
  kv_lora_rank: {kind: count, absent: 512}
  qk_nope_head_dim: {kind: count, absent: 128}
  qk_rope_head_dim: {kind: count, absent: 64}
  v_head_dim: {kind: count, absent: 128}
  rope_interleave: {kind: flag, absent: true}
  first_k_dense_replace: {kind: index, absent: 3}
  moe_intermediate_size: {kind: count, absent: 2048}
  n_routed_experts: {kind: depth, absent: 256}
  n_shared_experts: {kind: depth_or_zero, absent: 1}
  num_experts_per_tok: {kind: depth, absent: 8}
  n_group: {kind: depth, absent: 8}
  topk_group: {kind: depth, absent: 4}
  norm_topk_prob: {kind: flag, absent: true}
  routed_scaling_factor: {kind: positive, absent: 2.5}

only:
  moe_layer_freq: [1]
  scoring_func: [sigmoid]
  topk_method: [noaux_tc]

harmless: [auto_map, aux_loss_alpha, ep_size, num_mtp_layers, num_nextn_predict_layers, qk_head_dim, seq_aux]

let:
  stated: =rope_scaling or rope_parameters or {}
  is_scaled: =stated.get('rope_type', stated.get('type', 'default')) != 'default' and stated.get('factor', 1) > 1
  growth: =1 + 0.1 * (stated.get('mscale_all_dim') or 0) * ln(stated.factor) if is_scaled else 1

architecture:
  layer:
    mixer: latent_attention
    ffn: ='dense' if layer < first_k_dense_replace else 'experts'
  latent_attention:
    heads: =num_attention_heads
    query_rank: =q_lora_rank
    rank: =kv_lora_rank
    plain_dim: =qk_nope_head_dim
    rope_dim: =qk_rope_head_dim
    value_dim: =v_head_dim
    bias: =attention_bias
    norm_eps: 1.0e-6
    rope: {parameters: =stated, theta: =rope_theta, is_interleaved: =rope_interleave}
    scale: =(qk_nope_head_dim + qk_rope_head_dim) ** -0.5 * growth * growth
  experts:
    count: =n_routed_experts
    chosen: =num_experts_per_tok
    normalize: =norm_topk_prob
    width: =moe_intermediate_size
    sigmoid: {groups: =n_group, chosen_groups: =topk_group, scale: =routed_scaling_factor}
    shared_width: =moe_intermediate_size * n_shared_experts

tensors:
  query_down: "{prefix}layers.{layer}.self_attn.q_a_proj"
  query_norm: "{prefix}layers.{layer}.self_attn.q_a_layernorm"
  query_up: "{prefix}layers.{layer}.self_attn.q_b_proj"
  latent_down: "{prefix}layers.{layer}.self_attn.kv_a_proj_with_mqa"
  latent_norm: "{prefix}layers.{layer}.self_attn.kv_a_layernorm"
  # GGUF keeps the two apart.
  key_up:
    - {name: &up "{prefix}layers.{layer}.self_attn.kv_b_proj", parts: &dims "=[qk_nope_head_dim, v_head_dim]", part: 0, run: =qk_nope_head_dim}
    - "{prefix}layers.{layer}.self_attn.k_b_proj"
  value_up:
    - {name: *up, parts: *dims, part: 1, run: =v_head_dim}
    - "{prefix}layers.{layer}.self_attn.v_b_proj"
  router_bias: {name: "{prefix}layers.{layer}.mlp.gate.e_score_correction_bias", weight: ""}
  shared_gate: "{prefix}layers.{layer}.mlp.shared_experts.gate_proj"
  shared_up: "{prefix}layers.{layer}.mlp.shared_experts.up_proj"
  shared_down: "{prefix}layers.{layer}.mlp.shared_experts.down_proj"

# The layer after the last one predicts further tokens.
unused_tensors: ["='model.layers.%d.*' % num_hidden_layers"]
