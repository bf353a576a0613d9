extends: olmo2

settings:
  rope_theta: {kind: positive, absent: 500000.0}
  rope_parameters: {kind: by_layer_type, absent: null}
  sliding_window: {kind: count, absent: 4096, nullable: true}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}

let:
  slides: =layer_types[layer] == 'sliding_attention' if layer_types else (layer + 1) % 4 > 0
  own_rope: =(rope_parameters or {}).get('sliding_attention' if slides else 'full_attention') or {}

architecture:
  attention:
    window: =sliding_window if slides else none
    rope:
      parameters: =own_rope if slides else dict(own_rope, **(rope_scaling or {}))
