name: draft
num_draft_tokens: 3
temperature: ${sampling.temperature}
tree_draft: false
max_rejection_retries: 0
draft:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: auto
  quantize: null
  ignore_settings: []
