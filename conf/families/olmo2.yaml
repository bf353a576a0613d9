extends: _llama_like

settings:
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  attention_bias: {kind: flag, absent: false}

architecture:
  model: {pre_norms: false, post_norms: true}
  attention: {qkv_bias: =attention_bias, out_bias: =attention_bias, projection_norms: true}

tensors:
  mixer_post_norm: "{prefix}layers.{layer}.post_attention_layernorm"
  ffn_post_norm: "{prefix}layers.{layer}.post_feedforward_layernorm"
