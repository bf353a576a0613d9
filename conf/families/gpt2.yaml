extends: _common

settings:
  n_layer: {kind: depth}
  n_embd: {kind: count}
  n_inner: {kind: count, absent: null}
  n_head: {kind: count}
  n_positions: {kind: count, absent: 1024}
  vocab_size: {kind: count, absent: 50257}
  layer_norm_epsilon: {kind: small, absent: 1.0e-5}
  scale_attn_weights: {kind: flag, absent: true}
  scale_attn_by_inverse_layer_idx: {kind: flag, absent: false}
  tie_word_embeddings: {kind: flag, absent: true}

only:
  activation_function: [gelu_new, gelu_pytorch_tanh]

harmless: ["*_pdrop", "summary_*", n_ctx, n_special, predict_special_tokens, reorder_and_upcast_attn, task_specific_params]

let:
  root_scale: =(n_embd // n_head) ** -0.5 if scale_attn_weights else 1.0

architecture:
  model:
    vocabulary: =vocab_size
    hidden: =n_embd
    layers: =n_layer
    context: =n_positions
    tied_head: =tie_word_embeddings
    learned_positions: true
    norm: {eps: =layer_norm_epsilon, is_layer_norm: true}
  attention:
    heads: =n_head
    kv_heads: =n_head
    head_dim: =n_embd // n_head
    qkv_bias: true
    out_bias: true
    rope: null
    scale: =root_scale / (layer + 1) if scale_attn_by_inverse_layer_idx else root_scale
  dense: {width: =n_inner or 4 * n_embd, bias: true, is_gated: false, activation: {name: gelu}}

prefixes: [transformer., ""]
tensors:
  embedding: "{prefix}wte"
  positions: "{prefix}wpe"
  final_norm: "{prefix}ln_f"
  head: lm_head
  mixer_norm: "{prefix}h.{layer}.ln_1"
  query: {name: "{prefix}h.{layer}.attn.c_attn", transposed: true, parts: 3, part: 0}
  key: {name: "{prefix}h.{layer}.attn.c_attn", transposed: true, parts: 3, part: 1}
  value: {name: "{prefix}h.{layer}.attn.c_attn", transposed: true, parts: 3, part: 2}
  attention_out: {name: "{prefix}h.{layer}.attn.c_proj", transposed: true}
  ffn_norm: "{prefix}h.{layer}.ln_2"
  up: {name: "{prefix}h.{layer}.mlp.c_fc", transposed: true}
  down: {name: "{prefix}h.{layer}.mlp.c_proj", transposed: true}

# Old checkpoints store the causal mask.
unused_tensors: ["*.attn.bias", "*.attn.masked_bias"]
