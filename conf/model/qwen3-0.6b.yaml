defaults: [stock]
source: Qwen/Qwen3-0.6B
revision: auto
