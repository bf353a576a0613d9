# Perplexity on Wikipedia's articles.  doppler run experiment=wikitext
# As lm-evaluation-harness's `wikitext` with max_length=2048: the text is detokenised, and words and bytes are counted
# before that.
defaults: [base, task: score]

task:
  data: {source: EleutherAI/wikitext_document_level, subset: wikitext-2-raw-v1, split: test}
  context: ""
  text: >-
    {{ page | replace("s '", "s'") | regex_replace("/' [0-9]/", "/'[0-9]/")
       | replace(" @-@ ", "-") | replace(" @,@ ", ",") | replace(" @.@ ", ".")
       | replace(" : ", ": ") | replace(" ; ", "; ") | replace(" . ", ". ")
       | replace(" ! ", "! ") | replace(" ? ", "? ") | replace(" , ", ", ")
       | regex_replace("\\(\\s*([^)]*?)\\s*\\)", "(\\1)")
       | regex_replace("\\[\\s*([^\\]]*?)\\s*\\]", "[\\1]")
       | regex_replace("\\{\\s*([^}]*?)\\s*\\}", "{\\1}")
       | regex_replace('"\\s*([^"]*?)\\s*"', '"\\1"')
       | regex_replace("'\\s*([^']*?)\\s*'", "'\\1'")
       | replace("= = = =", "====") | replace("= = =", "===") | replace("= =", "==")
       | replace(" ° ", "°") | replace(" \n", "\n") | replace("\n ", "\n") | replace(" N ", " 1 ") | replace(" 's", "'s") }}
  words: (page | regex_replace('\\s+', ' ')).split(' ') | length
  bytes: page.encode() | length
  window: 2049
  stride: 2048
