extends: qwen2
name: qwen3
constants: {model_type: qwen3}
tensor_flags: {attention_bias: blk.0.attn_q.bias}
