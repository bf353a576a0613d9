extends: _llama_like

settings:
  max_position_embeddings: {kind: count, absent: 4096}
  original_max_position_embeddings: {kind: count, absent: 4096}
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  partial_rotary_factor: {kind: positive, absent: 1.0}
  sliding_window: {kind: count, absent: null}

only:
  partial_rotary_factor: null

# Transformers ignores the last two.
harmless: ["*_pdrop", auto_map, full_attn_mod, interpolate_factor]

let:
  stated: =rope_scaling or rope_parameters or {}
  # The first releases had other names for LongRoPE.
  is_longrope: =stated.get('rope_type', stated.get('type')) in ('longrope', 'su', 'yarn')
  longrope: =dict(stated, rope_type='longrope', original_max_position_embeddings=original_max_position_embeddings)

architecture:
  attention:
    window: =sliding_window
    rope:
      parameters: =longrope if is_longrope else stated
      fraction: =stated.get('partial_rotary_factor') or partial_rotary_factor

tensors:
  query:
    name: &qkv "{prefix}layers.{layer}.self_attn.qkv_proj"
    parts: &heads =[num_attention_heads] + [num_key_value_heads or num_attention_heads] * 2
    part: 0
  key: {name: *qkv, parts: *heads, part: 1}
  value: {name: *qkv, parts: *heads, part: 2}
  gate: {name: "{prefix}layers.{layer}.mlp.gate_up_proj", parts: 2, part: 0}
  up: {name: "{prefix}layers.{layer}.mlp.gate_up_proj", parts: 2, part: 1}
