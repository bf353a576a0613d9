extends: _common
name: gptneox
constants:
  model_type: gpt_neox
  rotary_pct: 1.0
  rope_parameters: {rope_theta: 10000.0}
settings:
  num_hidden_layers: block_count
  hidden_size: embedding_length
  intermediate_size: feed_forward_length
  num_attention_heads: attention.head_count
  max_position_embeddings: context_length
  layer_norm_eps: attention.layer_norm_epsilon
  use_parallel_residual: use_parallel_residual
optional_settings: {num_key_value_heads: null, head_dim: null}
tensor_flags: {attention_bias: blk.0.attn_qkv.bias}
rules: [rope]
tensors:
  token_embd: gpt_neox.embed_in
  output_norm: gpt_neox.final_layer_norm
  output: embed_out
layer_prefix: gpt_neox.layers
layer_tensors:
  attn_norm: input_layernorm
  attn_qkv: [attention.query_key_value, head_by_head]
  attn_output: attention.dense
  ffn_norm: post_attention_layernorm
  ffn_up: mlp.dense_h_to_4h
  ffn_down: mlp.dense_4h_to_h
