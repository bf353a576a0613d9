extends: qwen35
name: qwen35moe
constants: {model_type: qwen3_5_moe_text}
settings:
  intermediate_size: null
  num_experts: expert_count
  num_experts_per_tok: expert_used_count
  moe_intermediate_size: expert_feed_forward_length
  shared_expert_intermediate_size: expert_shared_feed_forward_length
harmless: [feed_forward_length]
layer_tensors:
  ffn_gate_inp_shexp: [mlp.shared_expert_gate, one_row]
  ffn_gate_shexp: mlp.shared_expert.gate_proj
  ffn_up_shexp: mlp.shared_expert.up_proj
  ffn_down_shexp: mlp.shared_expert.down_proj
