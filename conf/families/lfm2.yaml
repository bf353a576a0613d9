extends: _llama_like

settings:
  intermediate_size: {kind: count, absent: 12288}
  num_key_value_heads: {kind: count, absent: 8}
  max_position_embeddings: {kind: count, absent: 128000}
  norm_eps: {kind: small, absent: 1.0e-5}
  rope_theta: {kind: positive, absent: 1000000.0}
  tie_word_embeddings: {kind: flag, absent: true}
  tie_embedding: {kind: flag, absent: null}
  layer_types: {kind: names, absent: null, of: [full_attention, conv]}
  full_attn_idxs: {kind: indices, absent: null}
  conv_L_cache: {kind: depth, absent: 3}
  conv_bias: {kind: flag, absent: false}
  block_ff_dim: {kind: count, absent: null}
  block_auto_adjust_ff_dim: {kind: flag, absent: true}
  block_ffn_dim_multiplier: {kind: positive, absent: 1.0, nullable: true}
  block_multiple_of: {kind: count, absent: 256}

only:
  block_use_swiglu: [true]
  use_pos_enc: [true]

# These repeat other settings or belong to training, and Transformers does not read them.
harmless: ["*_init", "*_init_scale", block_dim, block_norm_eps, conv_dim, conv_dim_out, num_heads]

let:
  attends: =layer_types[layer] != 'conv' if layer_types else full_attn_idxs is none or layer in full_attn_idxs
  stated: =block_ff_dim or intermediate_size
  shrunk: =2 * stated // 3
  adjusted: >-
    =-(-(block_ffn_dim_multiplier * shrunk) | int // block_multiple_of) * block_multiple_of
    if block_ffn_dim_multiplier else shrunk

architecture:
  model:
    tied_head: =tie_word_embeddings if tie_embedding is none else tie_embedding
    norm: {eps: =norm_eps}
  layer:
    mixer: ='attention' if attends else 'short_conv'
  attention: {head_norms: true}
  short_conv: {taps: =conv_L_cache, bias: =conv_bias}
  dense: {width: =adjusted if block_auto_adjust_ff_dim else stated}

tensors:
  final_norm: "{prefix}embedding_norm"
  mixer_norm: "{prefix}layers.{layer}.operator_norm"
  query_norm: "{prefix}layers.{layer}.self_attn.q_layernorm"
  key_norm: "{prefix}layers.{layer}.self_attn.k_layernorm"
  attention_out: "{prefix}layers.{layer}.self_attn.out_proj"
  conv_in: "{prefix}layers.{layer}.conv.in_proj"
  conv: "{prefix}layers.{layer}.conv.conv"
  conv_out: "{prefix}layers.{layer}.conv.out_proj"
  ffn_norm: "{prefix}layers.{layer}.ffn_norm"
  gate: "{prefix}layers.{layer}.feed_forward.w1"
  up: "{prefix}layers.{layer}.feed_forward.w3"
  down: "{prefix}layers.{layer}.feed_forward.w2"
