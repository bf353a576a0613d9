# The keys and tensor names that most families took over from Llama.
extends: _common

settings:
  num_hidden_layers: {kind: depth}
  hidden_size: {kind: count}
  intermediate_size: {kind: count}
  vocab_size: {kind: count}
  num_attention_heads: {kind: count}
  num_key_value_heads: {kind: count, absent: null}
  head_dim: {kind: count, absent: null}
  max_position_embeddings: {kind: count, absent: 2048}
  rms_norm_eps: {kind: small, absent: 1.0e-6}
  rope_theta: {kind: positive, absent: 10000.0}
  rope_scaling: {kind: object, absent: null}
  rope_parameters: {kind: object, absent: null}
  tie_word_embeddings: {kind: flag, absent: false}

only:
  hidden_act: [silu, swish]
  partial_rotary_factor: [1.0]

harmless: [pretraining_tp]

let:
  head_width: =head_dim or hidden_size // num_attention_heads

architecture:
  model:
    vocabulary: =vocab_size
    hidden: =hidden_size
    layers: =num_hidden_layers
    context: =max_position_embeddings
    tied_head: =tie_word_embeddings
    norm: {eps: =rms_norm_eps}
  attention:
    heads: =num_attention_heads
    kv_heads: =num_key_value_heads or num_attention_heads
    head_dim: =head_width
    rope: {parameters: =rope_scaling or rope_parameters, theta: =rope_theta}
    scale: =head_width ** -0.5
  dense: {width: =intermediate_size}

prefixes: [model.]
tensors:
  embedding: "{prefix}embed_tokens"
  final_norm: "{prefix}norm"
  head: lm_head
  mixer_norm: "{prefix}layers.{layer}.input_layernorm"
  query: "{prefix}layers.{layer}.self_attn.q_proj"
  key: "{prefix}layers.{layer}.self_attn.k_proj"
  value: "{prefix}layers.{layer}.self_attn.v_proj"
  query_norm: "{prefix}layers.{layer}.self_attn.q_norm"
  key_norm: "{prefix}layers.{layer}.self_attn.k_norm"
  attention_out: "{prefix}layers.{layer}.self_attn.o_proj"
  ffn_norm: "{prefix}layers.{layer}.post_attention_layernorm"
  gate: "{prefix}layers.{layer}.mlp.gate_proj"
  up: "{prefix}layers.{layer}.mlp.up_proj"
  down: "{prefix}layers.{layer}.mlp.down_proj"
  router: "{prefix}layers.{layer}.mlp.gate"
  expert_gate:
    - "{prefix}layers.{layer}.mlp.experts.{expert}.gate_proj"
    - {name: "{prefix}layers.{layer}.mlp.experts.gate_up_proj", weight: "", parts: 2, part: 0}
  expert_up:
    - "{prefix}layers.{layer}.mlp.experts.{expert}.up_proj"
    - {name: "{prefix}layers.{layer}.mlp.experts.gate_up_proj", weight: "", parts: 2, part: 1}
  expert_down:
    - "{prefix}layers.{layer}.mlp.experts.{expert}.down_proj"
    - {name: "{prefix}layers.{layer}.mlp.experts.down_proj", weight: ""}

# Old checkpoints store RoPE's frequencies, which follow from the settings.
unused_tensors: ["*.rotary_emb.inv_freq"]
