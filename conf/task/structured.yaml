defaults: [generate]

name: structured
# Give one of these three.
schema: null
regex: null
choices: null
max_whitespace: 8
max_output_chars: 65536
reasoning: null
