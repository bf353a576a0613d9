source: HuggingFaceTB/SmolLM2-135M-Instruct
revision: auto
tokenizer: null
chat_template: null
ignore_settings: []
