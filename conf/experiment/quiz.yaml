# Do examples help a small model to answer in one word?  doppler sweep experiment=quiz
# The rows are model-written. Nothing but the model is downloaded.
defaults: [base, task: evaluate]

task:
  data: {source: data/quiz.jsonl}
  prompt: "Question: {{ question }}\nAnswer:"
  target: "{{ answer }}"
  fewshot: {source: data/quiz_examples.jsonl}
  grader: normalized
  by: subject
sampling:
  max_tokens: 12
  stop: ["\n"]
sweep:
  grid:
    task.fewshot.count: [0, 3]
