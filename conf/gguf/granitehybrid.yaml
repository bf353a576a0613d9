extends: granitemoe
name: granitehybrid
constants: {model_type: granitemoehybrid, num_local_experts: 0, num_experts_per_tok: 0}
settings:
  num_local_experts: null
  num_experts_per_tok: null
  shared_intermediate_size: expert_shared_feed_forward_length
  mamba_d_conv: ssm.conv_kernel
  mamba_d_state: ssm.state_size
  mamba_n_groups: ssm.group_count
  mamba_n_heads: ssm.time_step_rank
optional_settings:
  num_local_experts: expert_count
  num_experts_per_tok: expert_used_count
rules: [mamba_layers]
layer_tensors:
  ssm_in: mamba.in_proj
  ssm_conv1d.weight: [mamba.conv1d.weight, depthwise]
  ssm_conv1d.bias: mamba.conv1d.bias
  ssm_dt.bias: mamba.dt_bias
  ssm_a: [mamba.A_log, log_of_negative, flat]
  ssm_d: [mamba.D, flat]
  ssm_norm: [mamba.norm, flat]
  ssm_out: mamba.out_proj
  ffn_gate: null
  ffn_up: null
  ffn_gate + ffn_up: [shared_mlp.input_linear, rows]
  ffn_down: shared_mlp.output_linear
  ffn_gate_shexp + ffn_up_shexp: [shared_mlp.input_linear, rows]
  ffn_down_shexp: shared_mlp.output_linear
