extends: granite

settings:
  num_local_experts: {kind: depth, absent: 8}
  num_experts_per_tok: {kind: depth, absent: 2}

harmless: [output_router_logits, router_aux_loss_coef]

architecture:
  layer: {ffn: experts}
  experts: {count: =num_local_experts, chosen: =num_experts_per_tok, width: =intermediate_size}

tensors:
  router: ["{prefix}layers.{layer}.block_sparse_moe.router.layer", "{prefix}layers.{layer}.block_sparse_moe.router"]
  expert_gate:
    - {name: "{prefix}layers.{layer}.block_sparse_moe.input_linear", parts: 2, part: 0}
    - {name: "{prefix}layers.{layer}.block_sparse_moe.experts.gate_up_proj", weight: "", parts: 2, part: 0}
  expert_up:
    - {name: "{prefix}layers.{layer}.block_sparse_moe.input_linear", parts: 2, part: 1}
    - {name: "{prefix}layers.{layer}.block_sparse_moe.experts.gate_up_proj", weight: "", parts: 2, part: 1}
  expert_down:
    - "{prefix}layers.{layer}.block_sparse_moe.output_linear"
    - {name: "{prefix}layers.{layer}.block_sparse_moe.experts.down_proj", weight: ""}
