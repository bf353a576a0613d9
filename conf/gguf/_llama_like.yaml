# The keys and tensor names that most architectures took over from Llama.
extends: _common
constants:
  rope_parameters: {rope_theta: 10000.0}
settings:
  num_hidden_layers: block_count
  hidden_size: embedding_length
  intermediate_size: feed_forward_length
  num_attention_heads: attention.head_count
  max_position_embeddings: context_length
  rms_norm_eps: attention.layer_norm_rms_epsilon
rules: [rope]
tensors:
  token_embd: model.embed_tokens
  output_norm: model.norm
layer_prefix: model.layers
layer_tensors:
  attn_norm: input_layernorm
  attn_q: self_attn.q_proj
  attn_k: self_attn.k_proj
  attn_v: self_attn.v_proj
  attn_output: self_attn.o_proj
  attn_q_norm: self_attn.q_norm
  attn_k_norm: self_attn.k_norm
  ffn_norm: post_attention_layernorm
  ffn_gate: mlp.gate_proj
  ffn_up: mlp.up_proj
  ffn_down: mlp.down_proj
  ffn_gate_inp: mlp.gate
  ffn_gate_exps: mlp.experts.{expert}.gate_proj
  ffn_up_exps: mlp.experts.{expert}.up_proj
  ffn_down_exps: mlp.experts.{expert}.down_proj
  ffn_gate_up_exps.weight: mlp.experts.gate_up_proj
