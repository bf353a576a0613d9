defaults: [stock]
source: openai/gpt-oss-20b
revision: auto
