extends: qwen3_5_text

settings:
  intermediate_size: {kind: count, absent: null}
  num_key_value_heads: {kind: count, absent: 2}
  num_experts: {kind: depth, absent: 256}
  num_experts_per_tok: {kind: depth, absent: 8}
  moe_intermediate_size: {kind: count, absent: 512}
  shared_expert_intermediate_size: {kind: count, absent: 512}

only:
  norm_topk_prob: [true]

harmless: [output_router_logits, router_aux_loss_coef]

architecture:
  layer: {ffn: experts}
  experts:
    count: =num_experts
    chosen: =num_experts_per_tok
    width: =moe_intermediate_size
    shared_width: =shared_expert_intermediate_size
    shared_gate: true

tensors:
  shared_gate: "{prefix}layers.{layer}.mlp.shared_expert.gate_proj"
  shared_up: "{prefix}layers.{layer}.mlp.shared_expert.up_proj"
  shared_down: "{prefix}layers.{layer}.mlp.shared_expert.down_proj"
  shared_router: "{prefix}layers.{layer}.mlp.shared_expert_gate"
