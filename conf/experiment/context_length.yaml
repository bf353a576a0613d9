# How much does more context lower perplexity?  doppler sweep experiment=context_length
defaults: [base, task: score]

task:
  prompts: data/passage.txt
sweep:
  paired:
    task.window: [16, 64, 256]
    task.stride: [8, 32, 128]
