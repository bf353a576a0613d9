defaults: [stock]
source: Qwen/Qwen3.5-0.8B
revision: auto
