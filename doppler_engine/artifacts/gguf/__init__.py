"""GGUF, presented as a checkpoint in Transformers' layout."""
