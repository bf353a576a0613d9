extends: _llama_like
name: olmo2
constants: {model_type: olmo2}
stop_tokens: [<|endoftext|>, <|im_end|>]
layer_tensors:
  attn_norm: null
  ffn_norm: null
  post_attention_norm: post_attention_layernorm
  post_ffw_norm: post_feedforward_layernorm
