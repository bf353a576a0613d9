# How each byte-level tokenizer cuts a text into words, by its name in GGUF's tokenizer.ggml.pre.
gpt-2: &gpt-2
  digits_apart: false # each digit is first made a word of its own
  first_patterns: [] # what these match is first cut out
  pattern: null # what a word is; null is GPT-2's own pattern
  composes: false # the text is first brought into Unicode's form NFC
  whole_words: false # a word that is a token is taken whole, whatever the merges would give
  adds_start: false # a raw text gets the start token, unless the file says otherwise
  # For vocab.json: the tokenizer classes and model types that split so, and the special tokens that they take for granted.
  used_by: [GPT2Tokenizer, gpt2]
  special_tokens: [<|endoftext|>]

olmo:
  <<: *gpt-2
  composes: true
  used_by: []

smollm: &digits
  <<: *gpt-2
  digits_apart: true
  used_by: []
refact: *digits
starcoder: *digits

llama-bpe: &llama
  <<: *gpt-2
  pattern: (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  whole_words: true
  adds_start: true
  used_by: []
llama3: *llama
lfm2: *llama
smaug-bpe:
  <<: *llama
  adds_start: false
dbrx:
  <<: *llama
  whole_words: false
  adds_start: false

deepseek-v3:
  <<: *gpt-2
  first_patterns: ['\p{N}{1,3}', '[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+']
  pattern: '[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  used_by: []

qwen2: &qwen
  <<: *gpt-2
  pattern: (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  composes: true
  used_by: [Qwen2Tokenizer, qwen2, qwen3, qwen3_moe]
deepseek-r1-qwen:
  <<: *qwen
  used_by: []
qwen35:
  <<: *qwen
  pattern: (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  used_by: [Qwen3_5Tokenizer]

tekken: &tekken
  <<: *llama
  pattern: '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
pixtral: *tekken
gpt-4o:
  <<: *llama
  pattern: '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:''s|''t|''re|''ve|''m|''ll|''d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:''s|''t|''re|''ve|''m|''ll|''d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'
  adds_start: false
