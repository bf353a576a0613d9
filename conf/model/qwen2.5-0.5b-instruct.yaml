defaults: [stock]
source: Qwen/Qwen2.5-0.5B-Instruct
revision: auto
