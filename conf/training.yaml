# The families that task=train takes. A test compares the gradients of each with PyTorch's.
families: [llama, mistral, qwen2, qwen3, gemma2, gemma3_text]
