name: ngram
num_draft_tokens: 3
min_ngram: 2
max_ngram: 4
