extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 8, nullable: true}
  max_position_embeddings: {kind: count, absent: 131072}
  sliding_window: {kind: count, absent: 4096, nullable: true}
  layer_types: {kind: names, absent: null, of: [full_attention, sliding_attention]}

# Of Mistral Small 3's vision tower.
harmless: ["*_token_index", multimodal_projector_bias, projector_hidden_act, spatial_merge_size, "vision_*"]

architecture:
  attention:
    window: =none if layer_types and layer_types[layer] == 'full_attention' else sliding_window

prefixes: [language_model.model., model.language_model.]
tensors:
  head: [lm_head, language_model.lm_head]
unused_tensors: ["*vision_tower.*", "*multi_modal_projector.*"]
