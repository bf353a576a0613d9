# The residual stream after each layer, at the prompt's last token.
defaults: [none]

probes:
  - {id: residual, stage: layer_out, layers: null, positions: [-1], dims: null, save: tensors}
