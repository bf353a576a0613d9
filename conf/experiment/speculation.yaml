# How often is a small model's draft right?  doppler sweep experiment=speculation
defaults: [base, speculative: draft]

model:
  source: HuggingFaceTB/SmolLM2-360M-Instruct
task:
  prompts:
    - Explain why the sky is blue.
    - Write a Python function that checks whether a number is prime.
    - Give me three tips for sleeping better.
sampling:
  max_tokens: 48
scheduler:
  max_batch: 1
sweep:
  grid:
    sampling.temperature: [0.0, 0.8]
  paired:
    speculative.tree_draft: [false, true]
    speculative.max_rejection_retries: [0, 1]
