extends: _llama_like

settings:
  vocab_size: {kind: count, absent: 256000}
  num_attention_heads: {kind: count, absent: 8}
  num_key_value_heads: {kind: count, absent: 4}
  head_dim: {kind: count, absent: 256}
  max_position_embeddings: {kind: count, absent: 8192}
  tie_word_embeddings: {kind: flag, absent: true}
  attention_bias: {kind: flag, absent: false}
  query_pre_attn_scalar: {kind: positive, absent: 256}
  sliding_window: {kind: count, absent: 4096}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}
  attn_logit_softcapping: {kind: positive, absent: 50.0, nullable: true}
  final_logit_softcapping: {kind: positive, absent: 30.0, nullable: true}

only:
  hidden_act: [gelu_pytorch_tanh]
  hidden_activation: [gelu_pytorch_tanh]

harmless: [sliding_window_size]

let:
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else layer is even

architecture:
  model:
    embedding_scale: =hidden_size ** 0.5
    norm: {gain_offset: 1.0}
    post_norms: true
    logit_cap: =final_logit_softcapping
  attention:
    qkv_bias: =attention_bias
    out_bias: =attention_bias
    scale: =query_pre_attn_scalar ** -0.5
    cap: =attn_logit_softcapping
    window: =sliding_window if slides else none
  dense: {activation: {name: gelu}}

tensors:
  mixer_post_norm: "{prefix}layers.{layer}.post_attention_layernorm"
  ffn_norm: "{prefix}layers.{layer}.pre_feedforward_layernorm"
  ffn_post_norm: "{prefix}layers.{layer}.post_feedforward_layernorm"
