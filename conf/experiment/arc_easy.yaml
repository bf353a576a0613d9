# School science, ARC's Easy set.  doppler run experiment=arc_easy
# The layout is that of lm-evaluation-harness's `arc_easy`.
defaults: [base, task: evaluate]

task:
  data: {source: allenai/ai2_arc, subset: ARC-Easy, split: test}
  prompt: "Question: {{ question }}\nAnswer:"
  choices: "{{ choices.text | map('regex_replace', '^', ' ') }}"
  target: "{{ choices.label.index(answerKey) }}"
  fewshot: {split: train}
