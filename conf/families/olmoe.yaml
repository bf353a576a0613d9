extends: _llama_like

settings:
  max_position_embeddings: {kind: count, absent: 4096}
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  attention_bias: {kind: flag, absent: false}
  num_experts: {kind: depth, absent: 64}
  num_local_experts: {kind: depth, absent: null}
  num_experts_per_tok: {kind: depth, absent: 8}
  norm_topk_prob: {kind: flag, absent: false}

only:
  clip_qkv: []

harmless: [output_router_logits, router_aux_loss_coef]

architecture:
  layer: {ffn: experts}
  attention: {qkv_bias: =attention_bias, out_bias: =attention_bias, projection_norms: true}
  experts:
    count: =num_local_experts or num_experts
    chosen: =num_experts_per_tok
    normalize: =norm_topk_prob
    width: =intermediate_size
