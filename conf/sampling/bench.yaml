# Nothing stops a sequence early, so every repeat does the same work.
defaults: [greedy]

stop_token_ids: []
