extends: _llama_like
name: olmoe
constants: {model_type: olmoe}
settings:
  num_experts: expert_count
  num_experts_per_tok: expert_used_count
