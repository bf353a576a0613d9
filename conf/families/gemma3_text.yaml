extends: gemma2

settings:
  vocab_size: {kind: count, absent: 262208}
  max_position_embeddings: {kind: count, absent: 131072}
  rope_theta: {kind: positive, absent: 1000000.0}
  rope_parameters: {kind: by_layer_type, absent: null}
  rope_local_base_freq: {kind: positive, absent: 10000.0}
  sliding_window_pattern: {kind: count, absent: 6}
  attn_logit_softcapping: {kind: positive, absent: null}
  final_logit_softcapping: {kind: positive, absent: null}

# Transformers reads this cap and never applies it, so there is nothing to agree with.
only:
  attn_logit_softcapping: []

harmless: ["*_token_index", mm_tokens_per_image, vision_config]

let:
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else (layer + 1) % sliding_window_pattern > 0
  own_rope: =(rope_parameters or {}).get('sliding_attention' if slides else 'full_attention') or {}

architecture:
  attention:
    head_norms: true
    rope:
      parameters: =own_rope if slides else dict(own_rope, **(rope_scaling or {}))
      theta: =rope_local_base_freq if slides else rope_theta

prefixes: [language_model.model., model.language_model.]
tensors:
  head: [lm_head, language_model.lm_head]
unused_tensors: ["*vision_tower.*", "*multi_modal_projector.*"]
