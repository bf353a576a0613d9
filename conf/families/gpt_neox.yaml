extends: _common

settings:
  num_hidden_layers: {kind: depth}
  hidden_size: {kind: count}
  intermediate_size: {kind: count}
  vocab_size: {kind: count}
  num_attention_heads: {kind: count}
  max_position_embeddings: {kind: count, absent: 2048}
  layer_norm_eps: {kind: small, absent: 1.0e-5}
  rotary_emb_base: {kind: positive, absent: 10000.0}
  rotary_pct: {kind: positive, absent: 0.25}
  rope_scaling: {kind: object, absent: null}
  rope_parameters: {kind: object, absent: null}
  attention_bias: {kind: flag, absent: true}
  use_parallel_residual: {kind: flag, absent: true}
  tie_word_embeddings: {kind: flag, absent: false}
  hidden_act: {kind: name, absent: gelu}

only:
  hidden_act: [gelu, gelu_fast, gelu_new, gelu_pytorch_tanh]

# Transformers 4 saved the first two as copies of rotary_emb_base and rotary_pct.
harmless: [rope_theta, partial_rotary_factor, is_decoder]

let:
  stated: =rope_scaling or rope_parameters or {}

architecture:
  model:
    vocabulary: =vocab_size
    hidden: =hidden_size
    layers: =num_hidden_layers
    context: =max_position_embeddings
    tied_head: =tie_word_embeddings
    norm: {eps: =layer_norm_eps, is_layer_norm: true}
    parallel_residual: =use_parallel_residual
  attention:
    heads: =num_attention_heads
    kv_heads: =num_attention_heads
    head_dim: =hidden_size // num_attention_heads
    qkv_bias: =attention_bias
    out_bias: =attention_bias
    rope:
      parameters: =stated
      theta: =rotary_emb_base
      fraction: =stated.get('partial_rotary_factor') or rotary_pct
    scale: =(hidden_size // num_attention_heads) ** -0.5
  dense:
    width: =intermediate_size
    bias: true
    is_gated: false
    activation: {name: ='exact_gelu' if hidden_act == 'gelu' else 'gelu'}

prefixes: [gpt_neox.]
tensors:
  embedding: "{prefix}embed_in"
  final_norm: "{prefix}final_layer_norm"
  head: [embed_out, lm_head]
  mixer_norm: "{prefix}layers.{layer}.input_layernorm"
  query: {name: &qkv "{prefix}layers.{layer}.attention.query_key_value", parts: 3, part: 0, run: &head =hidden_size // num_attention_heads}
  key: {name: *qkv, parts: 3, part: 1, run: *head}
  value: {name: *qkv, parts: 3, part: 2, run: *head}
  attention_out: "{prefix}layers.{layer}.attention.dense"
  ffn_norm: "{prefix}layers.{layer}.post_attention_layernorm"
  up: "{prefix}layers.{layer}.mlp.dense_h_to_4h"
  down: "{prefix}layers.{layer}.mlp.dense_4h_to_h"

# Old checkpoints store the causal mask and RoPE's frequencies.
unused_tensors: ["*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"]
