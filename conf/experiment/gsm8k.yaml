# Grade-school maths, five-shot.  doppler run experiment=gsm8k
# The layout is that of lm-evaluation-harness's `gsm8k` with its first_n sampler, and the figure its flexible-extract.
defaults: [base, task: evaluate]

task:
  data: {source: openai/gsm8k, subset: main, split: test}
  prompt: "Question: {{ question }}\nAnswer:"
  target: "{{ answer.split('#### ')[-1] }}"
  fewshot: {split: train, count: 5, answer: " {{ answer }}"}
  extract: '(-?[$\d.,]*\d)'
  grader: number
sampling:
  max_tokens: 256
  stop: ["Question:", "</s>", "<|im_end|>"]
