"""LoRA adapters, from PEFT folders and Doppler manifests."""
