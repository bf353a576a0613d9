# School science, ARC's Challenge set.  doppler run experiment=arc_challenge
# The layout is that of lm-evaluation-harness's `arc_challenge`.
defaults: [base, task: evaluate]

task:
  data: {source: allenai/ai2_arc, subset: ARC-Challenge, split: test}
  prompt: "Question: {{ question }}\nAnswer:"
  choices: "{{ choices.text | map('regex_replace', '^', ' ') }}"
  target: "{{ choices.label.index(answerKey) }}"
  fewshot: {split: train}
