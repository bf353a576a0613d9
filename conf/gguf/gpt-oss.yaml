extends: _llama_like
name: gpt-oss
constants:
  model_type: gpt_oss
  # Older converters leave this out, and every gpt-oss has it.
  rope_parameters: {rope_theta: 150000.0, truncate: false}
  _window_period: 2
settings:
  num_local_experts: expert_count
  num_experts_per_tok: expert_used_count
  sliding_window: attention.sliding_window
tensor_flags: {attention_bias: blk.0.attn_q.bias}
rules: [windows]
harmless: [expert_feed_forward_length]
stop_tokens: [<|endoftext|>, <|return|>, <|call|>]
layer_tensors:
  ffn_gate_exps: null
  ffn_up_exps: null
  ffn_down_exps: null
  attn_sinks.weight: self_attn.sinks
  post_attention_norm: post_attention_layernorm
  ffn_gate_inp: mlp.router
  ffn_gate_exps.weight + ffn_up_exps.weight: [mlp.experts.gate_up_proj_blocks, alternating]
  ffn_gate_exps.bias + ffn_up_exps.bias: [mlp.experts.gate_up_proj_bias, alternating]
  ffn_down_exps.weight: mlp.experts.down_proj_blocks
  ffn_down_exps.bias: mlp.experts.down_proj_bias
