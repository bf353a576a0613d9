extends: mistral

settings:
  head_dim: {kind: count, absent: 128, nullable: true}
  max_position_embeddings: {kind: count, absent: 262144}
  rms_norm_eps: {kind: small, absent: 1.0e-5}
  sliding_window: {kind: count, absent: null}
  rope_parameters:
    kind: with_query_growth
    absent:
      rope_type: yarn
      rope_theta: 1000000.0
      factor: 16.0
      original_max_position_embeddings: 16384
      mscale: 1.0
      mscale_all_dim: 1.0
      llama_4_scaling_beta: 0.1

only:
  layer_types: []
  rope_scaling: []

architecture:
  attention:
    rope:
      parameters: =dict(rope_parameters, llama_4_scaling_beta=none, max_position_embeddings=none)
    query_growth:
      rate: =rope_parameters.llama_4_scaling_beta
      period: =rope_parameters.original_max_position_embeddings
