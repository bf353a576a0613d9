# The likeliest ending of an everyday scene.  doppler run experiment=hellaswag
# The layout is that of lm-evaluation-harness's `hellaswag`, which removes WikiHow's bracketed tags.
defaults: [base, task: evaluate]

task:
  data: {source: Rowan/hellaswag, split: validation}
  prompt: >-
    {{ (activity_label ~ ': ' ~ ctx_a ~ ' ' ~ ctx_b.capitalize()) | trim
       | replace(' [title]', '. ') | regex_replace('\\[.*?\\]', '') | replace('  ', ' ') }}
  choices: >-
    {{ endings | map('trim') | map('replace', ' [title]', '. ') | map('regex_replace', '\\[.*?\\]', '')
       | map('replace', '  ', ' ') | map('regex_replace', '^', ' ') }}
  target: "{{ label }}"
  fewshot: {split: train}
