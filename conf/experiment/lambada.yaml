# The last word of a passage.  doppler run experiment=lambada
# The layout is that of lm-evaluation-harness's `lambada_openai`: its acc is greedy_match, its perplexity word_perplexity.
defaults: [base, task: score]

task:
  data: {source: EleutherAI/lambada_openai, subset: default, split: test}
  context: "{{ text.rpartition(' ')[0] }}"
  text: " {{ text.rpartition(' ')[2] }}"
  words: "1"
