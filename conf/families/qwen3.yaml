extends: qwen2

settings:
  head_dim: {kind: count, absent: 128}
  attention_bias: {kind: flag, absent: false}

architecture:
  attention: {qkv_bias: =attention_bias, out_bias: =attention_bias, head_norms: true}
