extends: llama

settings:
  num_key_value_heads: {kind: count, absent: 4, nullable: true}
  max_position_embeddings: {kind: count, absent: 32768}
  rope_theta: {kind: positive, absent: 2000000.0}
  tie_word_embeddings: {kind: flag, absent: true}
  no_rope_layers: {kind: indices, absent: null}  # 1 for a layer that does have RoPE
  no_rope_layer_interval: {kind: count, absent: 4}
  use_sliding_window: {kind: flag, absent: false}
  sliding_window: {kind: count, absent: null}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}

harmless: [max_window_layers]

let:
  turns: =no_rope_layers[layer] > 0 if no_rope_layers else (layer + 1) % no_rope_layer_interval > 0
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else use_sliding_window and not turns

architecture:
  attention:
    rope: {is_used: =turns}
    window: =sliding_window if slides else none
