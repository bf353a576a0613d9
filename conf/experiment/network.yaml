# Three answers, one of them an ensemble's, and an editor who reads them all.  doppler run experiment=network
defaults: [base, task: network]

sampling:
  max_tokens: 24
task:
  prompts: data/capitals.jsonl
  match: contains
  experts:
    - {id: plain, model: null, adapters: [], system: null, template: null, sampling: {}, embedding: null}
    - id: geographer
      model: null
      adapters: []
      system: You are a geographer. Answer in one sentence.
      template: null
      sampling: {temperature: 0.7}
      embedding: null
    - id: editor
      model: null
      adapters: []
      system: null
      template: "{input}\n\n{prompt}"
      sampling: {max_tokens: 12}
      embedding: null
  ensembles:
    - id: both
      members: [plain, geographer]
      merge: agreement
      weights: null
      temperature: 1.0
      agreement: {top_k: 5, min_agreement: 0.0}
      embedding: null
  network:
    topology: dag
    nodes:
      - {id: first, expert: plain, temperature: null, weight: null}
      - {id: second, expert: geographer, temperature: null, weight: null}
      - {id: joint, expert: both, temperature: null, weight: null}
      - {id: final, expert: editor, temperature: null, weight: null}
    edges:
      - {parent: joint, child: final, weight: 1.0}
      - {parent: first, child: final, weight: 0.5}
      - {parent: second, child: final, weight: 0.5}
