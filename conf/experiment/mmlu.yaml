# Exam questions in 57 subjects, by the likeliest letter.  doppler run experiment=mmlu
# The layout is that of lm-evaluation-harness's `mmlu`. For the usual five examples, add task.fewshot.count=5.
defaults: [base, task: evaluate]

task:
  data: {source: cais/mmlu, subset: all, split: test}
  system: "The following are multiple choice questions (with answers) about {{ subject.replace('_', ' ') }}."
  prompt: "{{ question.strip() }}\nA. {{ choices[0] }}\nB. {{ choices[1] }}\nC. {{ choices[2] }}\nD. {{ choices[3] }}\nAnswer:"
  choices: [" A", " B", " C", " D"]
  target: "{{ answer }}"
  fewshot: {split: dev, same: subject}
  by: subject
