# How do good and bad moods differ inside the model?  doppler run experiment=moods output.dir=moods
# The sentences are model-written. `steering` adds the difference of the means that this run saves.
defaults: [base]
task: {prompts: data/moods.jsonl, chat: false}
sampling: {max_tokens: 1}
diagnostics:
  probes:
    - {id: mood, stage: layer_out, layers: null, positions: [-1], dims: null, save: {mean_by: mood}}
