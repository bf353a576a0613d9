extends: granitemoe

settings:
  num_local_experts: {kind: depth_or_zero, absent: 8}
  num_experts_per_tok: {kind: depth_or_zero, absent: 2}
  shared_intermediate_size: {kind: count, absent: 1024}
  position_embedding_type: {kind: name, absent: null}
  layer_types: {kind: names, absent: null, of: [attention, full_attention, mamba, linear_attention]}
  mamba_n_heads: {kind: count, absent: 128}
  mamba_d_state: {kind: count, absent: 256}
  mamba_d_conv: {kind: depth, absent: 4}
  mamba_expand: {kind: count, absent: 2}
  mamba_conv_bias: {kind: flag, absent: true}
  mamba_proj_bias: {kind: flag, absent: false}

only:
  position_embedding_type: [rope, nope]
  normalization_function: [rmsnorm]
  mamba_n_groups: [1]
  time_step_limit: [[0.0, .inf], [0.0, {__float__: Infinity}]]

# A head's width follows from mamba_expand.
harmless: [init_method, mamba_chunk_size, mamba_d_head, time_step_max, time_step_min]

architecture:
  layer:
    mixer: ='attention' if layer_types and layer_types[layer] in ('attention', 'full_attention') else 'mamba2'
    ffn: ='experts' if num_local_experts else 'dense'
  attention:
    rope: {is_used: =position_embedding_type == 'rope'}
  mamba2:
    heads: =mamba_n_heads
    head_dim: =mamba_expand * hidden_size // mamba_n_heads
    state_size: =mamba_d_state
    taps: =mamba_d_conv
    conv_bias: =mamba_conv_bias
    bias: =mamba_proj_bias
  dense: {width: =shared_intermediate_size}
  experts: {shared_width: =shared_intermediate_size}

tensors:
  mamba_in: "{prefix}layers.{layer}.mamba.in_proj"
  conv: "{prefix}layers.{layer}.mamba.conv1d"
  mamba_log_rates: {name: "{prefix}layers.{layer}.mamba.A_log", weight: ""}
  mamba_step_bias: {name: "{prefix}layers.{layer}.mamba.dt_bias", weight: ""}
  mamba_skips: {name: "{prefix}layers.{layer}.mamba.D", weight: ""}
  mamba_norm: "{prefix}layers.{layer}.mamba.norm"
  mamba_out: "{prefix}layers.{layer}.mamba.out_proj"
  gate: &gate {name: "{prefix}layers.{layer}.shared_mlp.input_linear", parts: 2, part: 0}
  up: &up {name: "{prefix}layers.{layer}.shared_mlp.input_linear", parts: 2, part: 1}
  down: &down "{prefix}layers.{layer}.shared_mlp.output_linear"
  shared_gate: *gate
  shared_up: *up
  shared_down: *down
