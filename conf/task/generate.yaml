name: generate
prompts:
  - What is the capital of France, and what is it known for?
chat: true
samples: 1
chat_date: auto
chat_variables: {}
match: null
shard: null
