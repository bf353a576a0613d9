# Elementary science, by the likeliest of four endings.  doppler run experiment=openbookqa
# The layout is that of lm-evaluation-harness's `openbookqa`.
defaults: [base, task: evaluate]

task:
  data: {source: allenai/openbookqa, subset: main, split: test}
  prompt: "{{ question_stem }}"
  choices: "{{ choices.text | map('regex_replace', '^', ' ') }}"
  target: "{{ choices.label.index(answerKey.strip()) }}"
  fewshot: {split: train}
