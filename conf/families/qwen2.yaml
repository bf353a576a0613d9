extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 32, nullable: true}
  max_position_embeddings: {kind: count, absent: 32768}
  use_sliding_window: {kind: flag, absent: false}
  sliding_window: {kind: count, absent: 4096, nullable: true}
  max_window_layers: {kind: index, absent: 28}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}

let:
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else layer >= max_window_layers

architecture:
  attention:
    qkv_bias: true
    window: =sliding_window if use_sliding_window and slides else none
