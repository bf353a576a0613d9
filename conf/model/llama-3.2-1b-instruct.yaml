defaults: [stock]
source: meta-llama/Llama-3.2-1B-Instruct
revision: auto
