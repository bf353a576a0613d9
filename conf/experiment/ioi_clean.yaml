# What does GPT-2 compute on the way to the right name?  doppler run experiment=ioi_clean output.dir=clean
# The prompts are model-written. ioi_heads and ioi_positions patch with what this run saves.
defaults: [base, model: gpt2, task: score]
task: {prompts: data/ioi_clean.jsonl, window: 128, stride: 64}
diagnostics:
  probes:
    - {id: heads, stage: attn_out, layers: null, positions: [-1], dims: null, save: tensors}
    - {id: stream, stage: attn_input, layers: null, positions: prompt, dims: null, save: tensors}
    - {id: lens, stage: layer_out, layers: null, positions: prompt, dims: null, save: {top_tokens: 5, token: null}}
