extends: qwen3
name: qwen3moe
constants: {model_type: qwen3_moe, norm_topk_prob: true}
settings:
  num_experts: expert_count
  num_experts_per_tok: expert_used_count
  moe_intermediate_size: expert_feed_forward_length
layer_tensors:
  ffn_gate_inp: mlp.gate
  ffn_gate_exps: mlp.experts.{expert}.gate_proj
  ffn_up_exps: mlp.experts.{expert}.up_proj
  ffn_down_exps: mlp.experts.{expert}.down_proj
