# GGUF keeps no sliding window for this family.
extends: llama
name: smollm3
constants: {model_type: smollm3}
rules: [rope_layers]
stop_tokens: [<|im_end|>]
