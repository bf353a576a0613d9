extends: llama
only_with: expert_count
constants: {model_type: mixtral}
settings:
  num_local_experts: expert_count
  num_experts_per_tok: expert_used_count
tensor_flags: {attention_bias: null, mlp_bias: null}
layer_tensors:
  ffn_gate_inp: block_sparse_moe.gate
  ffn_gate_exps: block_sparse_moe.experts.{expert}.w1
  ffn_down_exps: block_sparse_moe.experts.{expert}.w2
  ffn_up_exps: block_sparse_moe.experts.{expert}.w3
