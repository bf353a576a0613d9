extends: llama
name: granite
constants: {model_type: granite}
settings:
  attention_multiplier: attention.scale
  embedding_multiplier: embedding_scale
  residual_multiplier: residual_scale
  logits_scaling: logit_scale
