extends: _llama_like

settings:
  vocab_size: {kind: count, absent: 262144}
  num_attention_heads: {kind: count, absent: 8}
  num_key_value_heads: {kind: count, absent: 4}
  head_dim: {kind: count, absent: 256}
  global_head_dim: {kind: count, absent: 512}
  num_global_key_value_heads: {kind: count, absent: null}
  per_layer_config: {kind: heads_by_layer, absent: null}  # in which Transformers saves those two
  max_position_embeddings: {kind: count, absent: 131072}
  tie_word_embeddings: {kind: flag, absent: true}
  attention_bias: {kind: flag, absent: false}
  attention_k_eq_v: {kind: flag, absent: false}
  sliding_window: {kind: count, absent: 512}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}
  rope_parameters:
    kind: by_layer_type
    absent:
      sliding_attention: {rope_type: default, rope_theta: 10000.0}
      full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.25}
  final_logit_softcapping: {kind: positive, absent: null}
  hidden_size_per_layer_input: {kind: index, absent: 256, nullable: true}
  vocab_size_per_layer_input: {kind: index, absent: 262144}
  num_kv_shared_layers: {kind: index, absent: 0}
  use_double_wide_mlp: {kind: flag, absent: false}
  enable_moe_block: {kind: flag, absent: false}
  num_experts: {kind: depth, absent: null}
  top_k_experts: {kind: depth, absent: null}
  moe_intermediate_size: {kind: count, absent: null}

only:
  hidden_act: [gelu_pytorch_tanh]
  hidden_activation: [gelu_pytorch_tanh]
  rope_scaling: []
  use_bidirectional_attention: [vision]

harmless: ["*_token_index", audio_config, vision_config, vision_soft_tokens_per_image]

let:
  # The last layer always sees the whole sequence.
  kinds: >-
    =(layer_types or (['sliding_attention'] * 5 + ['full_attention']) * num_hidden_layers)[:num_hidden_layers - 1]
    + ['full_attention']
  slides: =kinds[layer] == 'sliding_attention'
  global_heads: >-
    ={'head_dim': global_head_dim, 'num_key_value_heads': num_global_key_value_heads if attention_k_eq_v else none}
  heads: >-
    =({} if slides else global_heads) if per_layer_config is none
    else dict(per_layer_config.items() | selectattr(0, 'in', ['%d' % layer, '%02d' % layer, '%03d' % layer])).values()
    | first | default({})
  owners: =[num_hidden_layers - num_kv_shared_layers, 0] | max
  shares: =layer >= owners
  dense_width: =intermediate_size * (2 if shares and use_double_wide_mlp else 1)

architecture:
  model:
    embedding_scale: =hidden_size ** 0.5
    post_norms: true
    layer_inputs: >-
      ={'width': hidden_size_per_layer_input, 'vocabulary': vocab_size_per_layer_input, 'activation': {'name': 'gelu'}}
      if hidden_size_per_layer_input else none
    layer_scales: true
    logit_cap: =final_logit_softcapping
  layer:
    ffn: ='experts' if enable_moe_block else 'dense'
  attention:
    kv_heads: =heads.get('num_key_value_heads') or num_key_value_heads
    head_dim: =heads.get('head_dim') or head_dim
    qkv_bias: =attention_bias
    out_bias: =attention_bias
    head_norms: true
    value_norm: true
    values_from_keys: =attention_k_eq_v and not slides
    cache_of: =owners - 1 - kinds[:owners][::-1].index(kinds[layer]) if shares else none
    rope: {parameters: "=rope_parameters[kinds[layer]]"}
    scale: 1.0
    window: =sliding_window if slides else none
  dense: {width: =dense_width, activation: {name: gelu}}
  experts:
    count: =num_experts or 0
    chosen: =top_k_experts or 0
    width: =moe_intermediate_size or 0
    activation: {name: gelu}
    shared_width: =dense_width
    branch_norms: true

prefixes: [model.language_model., language_model.model.]
tensors:
  layer_embedding: "{prefix}embed_tokens_per_layer"
  layer_projection: "{prefix}per_layer_model_projection"
  layer_projection_norm: "{prefix}per_layer_projection_norm"
  layer_input_gate: "{prefix}layers.{layer}.per_layer_input_gate"
  layer_input_out: "{prefix}layers.{layer}.per_layer_projection"
  layer_input_norm: "{prefix}layers.{layer}.post_per_layer_input_norm"
  layer_scale: {name: "{prefix}layers.{layer}.layer_scalar", weight: ""}
  mixer_post_norm: "{prefix}layers.{layer}.post_attention_layernorm"
  ffn_norm: "{prefix}layers.{layer}.pre_feedforward_layernorm"
  ffn_post_norm: "{prefix}layers.{layer}.post_feedforward_layernorm"
  router: "{prefix}layers.{layer}.router.proj"
  router_norm: {name: "{prefix}layers.{layer}.router.scale", weight: ""}
  expert_scales: {name: "{prefix}layers.{layer}.router.per_expert_scale", weight: ""}
  experts_norm: "{prefix}layers.{layer}.pre_feedforward_layernorm_2"
  experts_post_norm: "{prefix}layers.{layer}.post_feedforward_layernorm_2"
  expert_gate: {name: "{prefix}layers.{layer}.experts.gate_up_proj", weight: "", parts: 2, part: 0}
  expert_up: {name: "{prefix}layers.{layer}.experts.gate_up_proj", weight: "", parts: 2, part: 1}
  expert_down: {name: "{prefix}layers.{layer}.experts.down_proj", weight: ""}
  shared_gate: "{prefix}layers.{layer}.mlp.gate_proj"
  shared_up: "{prefix}layers.{layer}.mlp.up_proj"
  shared_down: "{prefix}layers.{layer}.mlp.down_proj"
  shared_post_norm: "{prefix}layers.{layer}.post_feedforward_layernorm_1"

unused_tensors:
  - "*vision_tower.*"
  - "*audio_tower.*"
  - "*embed_vision.*"
  - "*embed_audio.*"
  # The published files have keys and values for the layers that share a cache too.
  - "='*layers.%d.self_attn.[kv]_*' % layer if shares else none"
