defaults: [bench]

max_tokens: 6
