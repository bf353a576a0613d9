# The other files here are the catalog. This one pins no revision, so that model.source alone can name another model.
source: HuggingFaceTB/SmolLM2-135M-Instruct
revision: auto
quantize: null
verify: true
tokenizer: null
chat_template: null
rope_factors: short
ignore_settings: []
