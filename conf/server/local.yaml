host: 127.0.0.1
port: 8000
api_key_file: null
model_name: auto
max_body_bytes: 1048576
max_queue: 1024
max_choices: 128
chat_max_tokens: auto
max_top_logprobs: 20
max_schema_chars: 32768
score_prompts: true
response_format:
  max_whitespace: 8
  max_output_chars: 65536
  reasoning: null
stall_seconds: 30.0
shutdown_seconds: 20.0
