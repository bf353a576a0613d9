extends: qwen3
name: qwen3moe
constants: {model_type: qwen3_moe, norm_topk_prob: true}
settings:
  num_experts: expert_count
  num_experts_per_tok: expert_used_count
  moe_intermediate_size: expert_feed_forward_length
