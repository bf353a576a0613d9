# What every family starts from. docs/families.md explains the sections and the formulas.
settings: {}
let: {}

only:
  is_causal: [true]

# Unknown keys that stand for tensors which we cannot read, so that model.ignore_settings is no cure.
unreadable:
  quantization: its weights are quantised for MLX, which is not supported; use the unquantised release, or a GGUF file
  vision_config: this family is not supported with a vision tower; use a text-only release, or a GGUF file
  audio_config: this family is not supported with an audio tower; use a text-only release, or a GGUF file

harmless:
  - "_*"
  - "*_token_id"
  - "*version*"
  - "*dropout*"
  - "*dtype"
  - "unsloth*"
  - architectures
  - cache_implementation
  - gradient_checkpointing
  - id2label
  - initializer_range
  - label2id
  - max_length
  - model_name
  - model_type
  - tokenizer_class
  - transformers.js_config
  - use_cache
  # These are checked apart, for every family.
  - compression_config
  - quantization_config
  # Older releases of Transformers saved these in every config. We never take sampling settings from a checkpoint.
  - "*_penalty"
  - "*no_repeat_ngram_size"
  - "*suppress_tokens"
  - "return_dict*"
  - chunk_size_feed_forward
  - do_sample
  - early_stopping
  - max_new_tokens
  - min_length
  - num_beam_groups
  - num_beams
  - num_return_sequences
  - output_attentions
  - output_hidden_states
  - pruned_heads  # which would show in the tensors' shapes
  - temperature
  - top_k
  - top_p
  - typical_p

# Every field of models/spec.py. A family must fill in those that are ??? in the blocks that it uses.
architecture:
  model:
    vocabulary: ???
    hidden: ???
    layers: ???
    context: ???
    tied_head: ???
    embedding_scale: 1.0
    learned_positions: false
    norm:
      eps: ???
      gain_offset: 0.0  # added to each stored gain
      is_layer_norm: false  # otherwise RMSNorm
    pre_norms: true  # a norm before each mixer and FFN
    post_norms: false  # and one after each
    parallel_residual: false  # whether the FFN reads the layer's input, as the mixer does
    layer_inputs: null  # or the width, vocabulary and activation of per-layer embeddings
    layer_scales: false  # a stored factor for each layer's output
    residual_scale: 1.0  # of what each mixer and FFN adds
    logit_scale: 1.0
    logit_cap: null  # c for c * tanh(logit / c)
  layer:
    mixer: attention  # or latent_attention, short_conv, delta_net or mamba2
    ffn: dense  # or experts
  attention:
    heads: ???
    kv_heads: ???
    head_dim: ???
    qkv_bias: false
    out_bias: false
    head_norms: false  # of each query and key head, before RoPE
    projection_norms: false  # of all queries together, and of all keys
    value_norm: false  # of each value head, without a gain
    values_from_keys: false  # whether the key projection gives the values too
    cache_of: null  # the earlier layer whose keys and values this one reads, having none of its own
    query_growth: null  # or a rate and a period: queries are multiplied by 1 + rate * ln(1 + position // period)
    rope:  # or null
      is_used: true  # in this layer
      parameters: ???  # an object as Transformers writes it, or null
      theta: ???
      fraction: 1.0  # of a head that turns
      is_interleaved: false  # whether a pair is two neighbours, or one element from each half
    scale: ???  # of the scores
    cap: null  # c for c * tanh(score / c)
    window: null  # the tokens that one sees, itself included
    sinks: false
    output_gate: false
  latent_attention:
    heads: ???
    query_rank: ???  # or null, for one full projection
    rank: ???  # of the latent that keys and values are made from
    plain_dim: ???  # the elements of a query or key head that do not turn
    rope_dim: ???  # and those that do
    value_dim: ???
    bias: false  # of the projections down, and of the output
    norm_eps: ???  # of the two latents
    rope: {is_used: true, parameters: "???", theta: "???", fraction: 1.0, is_interleaved: false}
    scale: ???
  mamba2:
    heads: ???
    head_dim: ???
    state_size: ???
    taps: ???
    conv_bias: ???
    bias: ???  # of the two projections
  short_conv:
    taps: ???
    bias: ???
  delta_net:
    key_heads: ???
    key_dim: ???
    value_heads: ???
    value_dim: ???
    taps: ???
  dense:
    width: ???
    bias: false
    is_gated: true
    activation: {name: silu}  # or exact_gelu, or gelu for its tanh approximation
  experts:
    count: ???
    chosen: ???
    normalize: true  # whether the chosen experts' weights sum to 1
    width: ???
    bias: false  # of the router too
    activation: {name: silu}  # or gelu, or clamped_swiglu with alpha and limit
    sigmoid: null  # for a softmax router; or the groups, the chosen_groups and the weights' scale of a sigmoid one
    shared_width: 0  # of an expert that every token uses
    shared_gate: false  # whether a sigmoid of its own weighs that one
    branch_norms: false  # Gemma 4's: the router and both kinds of expert have their own norms, and each expert a scale

prefixes: []
tensors: {}
unused_tensors: []
