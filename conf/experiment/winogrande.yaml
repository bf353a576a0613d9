# Which of two words makes the rest of the sentence likelier?  doppler run experiment=winogrande
# The layout is that of lm-evaluation-harness's `winogrande`.
defaults: [base, task: evaluate]

task:
  data: {source: allenai/winogrande, subset: winogrande_xl, split: validation}
  prompt:
    - "{{ sentence.partition('_')[0] }}{{ option1 }}"
    - "{{ sentence.partition('_')[0] }}{{ option2 }}"
  choices: " {{ sentence.partition('_')[2].strip() }}"
  target: "{{ ['1', '2'].index(answer | string) }}"
  fewshot: {split: train}
