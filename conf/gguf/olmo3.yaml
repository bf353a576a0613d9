extends: olmo2
only_with: attention.sliding_window
constants: {model_type: olmo3, _window_period: 4}
settings:
  sliding_window: attention.sliding_window
rules: [windows, local_rope]
