# How models set their reasoning apart: the choices of sampling.reasoning_format.
# signs: `auto` takes the first format with one of these in the chat template.
# start: what opens a thought, which a prompt may have written already.
# closing: what the model is made to write after sampling.max_reasoning_tokens.
# states: in each, the markers that lead to another. An output begins in `opening`, and any other text there begins the
#   answer. Text in `reasoning` and `answer` is kept, and that in other states is part of the format.
channels:
  signs: [<|channel|>]
  start: <|channel|>analysis<|message|>
  closing: <|end|><|start|>assistant<|channel|>final<|message|>
  states:
    opening: {<|channel|>: header}
    header: {analysis: analysis_header, <|message|>: answer}
    analysis_header: {<|message|>: reasoning}
    reasoning: {<|end|>: header}
    answer: {<|end|>: header}
think:
  signs: [<think>, </think>]
  start: <think>
  closing: "\n</think>\n\n"
  states:
    opening: {<think>: reasoning}
    reasoning: {</think>: answer}
    answer: {}
