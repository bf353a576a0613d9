extends: _llama_like

settings:
  attention_bias: {kind: flag, absent: false}
  mlp_bias: {kind: flag, absent: false}

harmless: [is_llama_config, max_sequence_length]

architecture:
  attention: {qkv_bias: =attention_bias, out_bias: =attention_bias}
  dense: {bias: =mlp_bias}
