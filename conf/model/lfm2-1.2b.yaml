defaults: [stock]
source: LiquidAI/LFM2-1.2B
revision: auto
