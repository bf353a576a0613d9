extends: mistral

settings:
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  rope_theta: {kind: positive, absent: 1000000.0}
  sliding_window: {kind: count, absent: null}
  num_local_experts: {kind: depth, absent: 8}
  num_experts_per_tok: {kind: depth, absent: 2}

harmless: [output_router_logits, router_aux_loss_coef, router_jitter_noise]

architecture:
  layer: {ffn: experts}
  experts: {count: =num_local_experts, chosen: =num_experts_per_tok, width: =intermediate_size}

tensors:
  router: ["{prefix}layers.{layer}.block_sparse_moe.gate", "{prefix}layers.{layer}.mlp.gate"]
  expert_gate:
    - "{prefix}layers.{layer}.block_sparse_moe.experts.{expert}.w1"
    - {name: "{prefix}layers.{layer}.mlp.experts.gate_up_proj", weight: "", parts: 2, part: 0}
  expert_up:
    - "{prefix}layers.{layer}.block_sparse_moe.experts.{expert}.w3"
    - {name: "{prefix}layers.{layer}.mlp.experts.gate_up_proj", weight: "", parts: 2, part: 1}
  expert_down:
    - "{prefix}layers.{layer}.block_sparse_moe.experts.{expert}.w2"
    - {name: "{prefix}layers.{layer}.mlp.experts.down_proj", weight: ""}
