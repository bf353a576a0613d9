# Which network puts the answer first, with no preamble?  doppler run experiment=evolve
defaults: [base, task: evolve]

sampling:
  max_tokens: 12
  stop: ["\n"]
task:
  prompts: data/short_answers.jsonl
  match: regex
  chat: false
  experts:
    - id: answerer
      model: null
      adapters: []
      system: null
      template: "Question: {input}\nAnswer:"
      sampling: {}
      embedding: null
    - id: explainer
      model: null
      adapters: []
      system: "Q: What is the food of bees?\nA: The food of bees is nectar."
      template: "Q: {input}\nA:"
      sampling: {}
      embedding: null
    - id: shortener
      model: null
      adapters: []
      system: "Text: Bees make honey.\nLast word: honey\n\nText: The sky is blue.\nLast word: blue"
      template: "Text:{input}\nLast word:"
      sampling: {max_tokens: 4}
      embedding: null
  fitness: {metric: accuracy, goal: max, node_cost: 0.01}
  space:
    max_nodes: 3
    temperature: null
  search:
    population: 8
    generations: 5
