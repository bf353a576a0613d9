# What every family starts from. docs/families.md explains the sections and the formulas.
settings: {}
let: {}

only:
  is_causal: [true]

# Unknown keys that stand for tensors which we cannot read, so that model.ignore_settings is no cure.
unreadable:
  quantization_config: its weights are quantised in a form that is not supported; use the unquantised release, or a GGUF file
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
    sandwich_norms: false  # a norm after each mixer and FFN, as well as before
    residual_scale: 1.0  # of what each mixer and FFN adds
    logit_scale: 1.0
    logit_cap: null  # c for c * tanh(logit / c)
  layer:
    mixer: attention  # or short_conv, or delta_net
    ffn: dense  # or experts
  attention:
    heads: ???
    kv_heads: ???
    head_dim: ???
    qkv_bias: false
    out_bias: false
    head_norms: false  # of each query and key head, before RoPE
    rope:  # or null
      parameters: ???  # an object as Transformers writes it, or null
      theta: ???
      fraction: 1.0  # of a head that turns
      is_interleaved: false  # whether a pair is two neighbours, or one element from each half
    scale: ???  # of the scores
    cap: null  # c for c * tanh(score / c)
    window: null  # the tokens that one sees, itself included
    sinks: false
    output_gate: false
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
    activation: {name: silu}  # or gelu, in its tanh approximation
  experts:
    count: ???
    chosen: ???
    normalize: true  # whether the chosen experts' weights sum to 1
    width: ???
    bias: false  # of the router too
    activation: {name: silu}  # or gelu, or clamped_swiglu with alpha and limit

prefixes: []
tensors: {}
unused_tensors: []
