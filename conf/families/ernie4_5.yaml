extends: _llama_like

settings:
  num_key_value_heads: {kind: count, absent: 2, nullable: true}
  head_dim: {kind: count, absent: 128, nullable: true}
  max_position_embeddings: {kind: count, absent: 131072}
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  rope_theta: {kind: positive, absent: 500000.0}
  tie_word_embeddings: {kind: flag, absent: true}
  use_bias: {kind: flag, absent: false}

# The first release came with code of its own, which Transformers has since taken in.
harmless: [auto_map]

architecture:
  attention: {qkv_bias: =use_bias, out_bias: =use_bias, rope: {is_interleaved: true}}
  dense: {bias: =use_bias}
