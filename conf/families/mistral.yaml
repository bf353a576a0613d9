extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 8, nullable: true}
  max_position_embeddings: {kind: count, absent: 131072}
  sliding_window: {kind: count, absent: 4096, nullable: true}

architecture:
  attention: {window: =sliding_window}
