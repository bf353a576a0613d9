extends: llama

settings:
  embedding_multiplier: {kind: positive, absent: 1.0}
  attention_multiplier: {kind: positive, absent: 1.0}
  residual_multiplier: {kind: positive, absent: 1.0}
  logits_scaling: {kind: positive, absent: 1.0}

architecture:
  model:
    embedding_scale: =embedding_multiplier
    residual_scale: =residual_multiplier
    logit_scale: =1 / logits_scaling
  attention: {scale: =attention_multiplier}
