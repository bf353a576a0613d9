extends: granite
name: granitemoe
constants: {model_type: granitemoe}
settings:
  num_local_experts: expert_count
  num_experts_per_tok: expert_used_count
layer_tensors:
  ffn_gate_inp: block_sparse_moe.router.layer
  ffn_gate_exps: null
  ffn_up_exps: null
  ffn_gate_up_exps.weight: block_sparse_moe.input_linear.weight
  ffn_gate_exps + ffn_up_exps: [block_sparse_moe.input_linear, consecutive]
  ffn_down_exps: block_sparse_moe.output_linear
