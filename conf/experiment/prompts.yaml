# Which prompt is better?  doppler sweep experiment=prompts
# The rows are model-written. Nothing but the model is downloaded.
defaults: [base, task: evaluate]
task:
  data: {source: data/quiz.jsonl}
  fewshot: {source: data/quiz_examples.jsonl, count: 1}
  target: "{{ answer }}"
  grader: normalized
sampling: {max_tokens: 8, stop: ["\n"]}
sweep:
  grid:
    task.prompt:
      - "{{ question }}"
      - "Question: {{ question }}\nAnswer:"
      - "Q: {{ question }}\nA (one word):"
