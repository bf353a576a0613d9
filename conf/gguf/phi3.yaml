extends: _llama_like
name: phi3
constants: {model_type: phi3}
optional_settings:
  original_max_position_embeddings: rope.scaling.original_context_length
rules: [longrope]
stop_tokens: [<|endoftext|>, <|end|>, <|im_end|>]
layer_tensors:
  attn_qkv: self_attn.qkv_proj
  ffn_up: mlp.gate_up_proj
