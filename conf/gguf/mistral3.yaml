extends: llama
name: mistral3
constants: {model_type: llama, _yarn_multiplier_unit: 1.0}
rules: [yarn_multiplier]
