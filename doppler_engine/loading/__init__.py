"""From a config to a model that is ready to load: deciding each `auto`, devices, and the model cache."""
