extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 4}
  head_dim: {kind: count, absent: 256}
  max_position_embeddings: {kind: count, absent: 32768}
  partial_rotary_factor: {kind: positive, absent: 0.25}
  attention_bias: {kind: flag, absent: false}
  layer_types: {kind: names, absent: null, of: [full_attention, linear_attention]}
  full_attention_interval: {kind: count, absent: 4}
  linear_conv_kernel_dim: {kind: depth, absent: 4}
  linear_num_key_heads: {kind: count, absent: 16}
  linear_key_head_dim: {kind: count, absent: 128}
  linear_num_value_heads: {kind: count, absent: 32}
  linear_value_head_dim: {kind: count, absent: 128}

only:
  partial_rotary_factor: null
  attn_output_gate: [true]
  output_gate_type: [swish, silu]  # of the delta net
  mlp_only_layers: [[]]

# Text needs neither the vision tower nor the layers for multi-token prediction.
harmless: ["mtp_*", vision_config]

let:
  attends: =layer_types[layer] == 'full_attention' if layer_types else (layer + 1) % full_attention_interval == 0

architecture:
  model:
    norm: {gain_offset: 1.0}
  layer:
    mixer: ='attention' if attends else 'delta_net'
  attention:
    qkv_bias: =attention_bias
    out_bias: =attention_bias
    head_norms: true
    rope: {fraction: =partial_rotary_factor}
    output_gate: true
  delta_net:
    key_heads: =linear_num_key_heads
    key_dim: =linear_key_head_dim
    value_heads: =linear_num_value_heads
    value_dim: =linear_value_head_dim
    taps: =linear_conv_kernel_dim

prefixes: [model.language_model.]
tensors:
  query: {name: "{prefix}layers.{layer}.self_attn.q_proj", parts: 2, part: 0, run: =head_dim}
  output_gate: {name: "{prefix}layers.{layer}.self_attn.q_proj", parts: 2, part: 1, run: =head_dim}
  delta_qkv: "{prefix}layers.{layer}.linear_attn.in_proj_qkv"
  delta_gate: "{prefix}layers.{layer}.linear_attn.in_proj_z"
  delta_strength: "{prefix}layers.{layer}.linear_attn.in_proj_b"
  delta_step: "{prefix}layers.{layer}.linear_attn.in_proj_a"
  conv: "{prefix}layers.{layer}.linear_attn.conv1d"
  delta_log_rates: {name: "{prefix}layers.{layer}.linear_attn.A_log", weight: ""}
  delta_step_bias: {name: "{prefix}layers.{layer}.linear_attn.dt_bias", weight: ""}
  delta_norm: "{prefix}layers.{layer}.linear_attn.norm"
  delta_out: "{prefix}layers.{layer}.linear_attn.out_proj"
unused_tensors: ["model.visual.*", "mtp.*"]
