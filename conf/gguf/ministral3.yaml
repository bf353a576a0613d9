extends: mistral3
only_with: attention.temperature_scale
constants: {model_type: ministral3}
tensor_flags: {attention_bias: null, mlp_bias: null}
settings:
  head_dim: attention.key_length
rules: [query_growth]
