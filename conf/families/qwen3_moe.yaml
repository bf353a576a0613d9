extends: qwen3

settings:
  num_key_value_heads: {kind: count, absent: 4}
  head_dim: {kind: count, absent: null}
  num_experts: {kind: depth, absent: 128}
  num_local_experts: {kind: depth, absent: null}
  num_experts_per_tok: {kind: depth, absent: 8}
  moe_intermediate_size: {kind: count, absent: 768}
  norm_topk_prob: {kind: flag, absent: false}
  decoder_sparse_step: {kind: count, absent: 1}
  mlp_only_layers: {kind: indices, absent: null}

# Transformers ignores the last two. A shared expert, or a lack of norms, would show in the tensors.
harmless: [output_router_logits, router_aux_loss_coef, shared_expert_intermediate_size, use_qk_norm]

let:
  slides: true

architecture:
  layer:
    ffn: ='dense' if layer in (mlp_only_layers or []) or (layer + 1) % decoder_sparse_step else 'experts'
  experts:
    count: =num_local_experts or num_experts
    chosen: =num_experts_per_tok
    normalize: =norm_topk_prob
    width: =moe_intermediate_size
