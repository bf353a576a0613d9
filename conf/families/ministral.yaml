# Transformers reads a `mistral` config that has layer_types as this family, so mistral.yaml has all of it.
extends: mistral
