extends: llama
name: granitemoe
constants: {model_type: granitemoe}
settings:
  num_local_experts: expert_count
  num_experts_per_tok: expert_used_count
  attention_multiplier: attention.scale
  embedding_multiplier: embedding_scale
  residual_multiplier: residual_scale
  logits_scaling: logit_scale
tensor_flags: {mlp_bias: null}
stop_tokens: []
layer_tensors:
  ffn_gate_inp: block_sparse_moe.router.layer
  ffn_gate_exps + ffn_up_exps: [block_sparse_moe.input_linear, consecutive]
  ffn_down_exps: block_sparse_moe.output_linear
