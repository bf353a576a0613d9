extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 8, nullable: true}
  head_dim: {kind: count, absent: 64, nullable: true}
  max_position_embeddings: {kind: count, absent: 131072}
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  rope_theta: {kind: positive, absent: 150000.0}
  rope_parameters:
    kind: object
    absent: {rope_type: yarn, factor: 32.0, truncate: false, original_max_position_embeddings: 4096}
  attention_bias: {kind: flag, absent: true}
  sliding_window: {kind: count, absent: 128}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}
  num_local_experts: {kind: depth, absent: 128}
  num_experts_per_tok: {kind: depth, absent: 4}
  swiglu_alpha: {kind: positive, absent: 1.702}
  swiglu_limit: {kind: positive, absent: 7.0}

only:
  quantization_config.quant_method: [mxfp4]

# The first two repeat other settings, and Transformers does not read them.
harmless: [experts_per_token, initial_context_length, output_router_logits, router_aux_loss_coef]

let:
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else layer is even

architecture:
  layer: {ffn: experts}
  attention:
    qkv_bias: =attention_bias
    out_bias: =attention_bias
    window: =sliding_window if slides else none
    sinks: true
  experts:
    count: =num_local_experts
    chosen: =num_experts_per_tok
    width: =intermediate_size
    bias: true
    activation: {name: clamped_swiglu, alpha: =swiglu_alpha, limit: =swiglu_limit}

# Gate and up rows alternate. The experts are stored transposed, except in MXFP4.
tensors:
  sinks: {name: "{prefix}layers.{layer}.self_attn.sinks", weight: ""}
  router: "{prefix}layers.{layer}.mlp.router"
  expert_gate:
    - &gate_up
      {name: "{prefix}layers.{layer}.mlp.experts.gate_up_proj", weight: _blocks, bias: _bias, parts: 2, run: 1}
    - {<<: *gate_up, weight: "", transposed: true}
  expert_up:
    - {<<: *gate_up, part: 1}
    - {<<: *gate_up, part: 1, weight: "", transposed: true}
  expert_down:
    - &down {name: "{prefix}layers.{layer}.mlp.experts.down_proj", weight: _blocks, bias: _bias}
    - {<<: *down, weight: "", transposed: true}
