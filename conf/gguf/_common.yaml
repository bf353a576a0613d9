# What every architecture starts from. A file adds to the lists and mappings of the one that it extends, and null
# removes an entry of a mapping.

# The file's general.architecture, and a key that must be set in it where two families share that name.
name: null
only_with: null

# Values of config.json, unless a key below gives another. Those that begin with _ are only for the rules.
constants: {}
# Values of config.json, and the key of each after the architecture's name.
settings: {}
optional_settings:
  num_key_value_heads: attention.head_count_kv
  head_dim: attention.key_length
# Values of config.json that say whether there is a certain tensor.
tensor_flags: {}
# What works out the rest, from artifacts/gguf/settings.py.
rules: []
# Keys that leave inference as it is. Any other that is not zero is refused.
harmless: [vocab_size, rope.scaling.finetuned, rope.scaling.yarn_ext_factor]
# Tokens that end a text or a turn, where the vocabulary has them.
stop_tokens: []

# GGUF's name, then Transformers' name and any steps from artifacts/gguf/tensors.py. Both may go on with .weight or .bias.
# `a + b` joins two tensors, `consecutive` or `alternating` along their second axis, or as `rows`.
# `a#2` reads a tensor a second time.
tensors:
  output: lm_head
layer_prefix: null
layer_tensors: {}
