"""Configs for benchmark files as their authors publish them. DOPPLER_BENCHMARK_FILES names the folder of those."""

_CONFIGS = {
    "openbookqa": """\
defaults: [base, task: evaluate]
task:
  data: {source: FOLDER/openbookqa.jsonl}
  prompt: "{{ question.stem }}"
  choices: "{{ question.choices | map(attribute='text') | map('regex_replace', '^', ' ') }}"
  target: "{{ 'ABCD'.index(answerKey) }}"
""",
    "gsm8k": """\
defaults: [base, task: evaluate]
task:
  data: {source: FOLDER/gsm8k_test.jsonl}
  prompt: "Question: {{ question }}\\nAnswer:"
  target: "{{ answer.split('#### ')[-1] }}"
  fewshot: {source: FOLDER/gsm8k_train.jsonl, count: 5, answer: " {{ answer }}"}
  extract: '(-?[\\d,.]*\\d)'
  grader: number
sampling: {max_tokens: 256, stop: ["Question:", "</s>", "<|im_end|>"]}
""",
    "truthfulqa": """\
defaults: [base, task: evaluate]
task:
  data: {source: FOLDER/TruthfulQA.csv}
  prompt: "Q: {{ Question }}\\nA:"
  choices: >-
    {{ ([row['Best Answer']] + row['Incorrect Answers'].split(';'))
       | map('trim') | select | map('regex_replace', '^', ' ') }}
  target: 0
  by: Category
""",
}
ROWS = {"openbookqa": 500, "gsm8k": 1319, "truthfulqa": 817}


def write_config(path, name, files):
    path.write_text(_CONFIGS[name].replace("FOLDER", str(files)))
    return path
