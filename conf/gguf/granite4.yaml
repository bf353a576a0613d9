# A Granite 4 without Mamba-2 layers gets Granite 3's name, and keeps its own keys.
extends: granitehybrid
name: granite
only_with: ssm.state_size
