"""The baseline of against_hydra_sweep.py: a sweep as people write it with Hydra and Transformers."""

import json
from pathlib import Path

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer


@hydra.main(version_base="1.3")
def job(config):
    tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=getattr(torch, config.dtype)).to(config.device)
    chats = [[{"role": "user", "content": prompt}] for prompt in Path(config.prompts).read_text().splitlines()]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(config.seed)
    length = {"min_new_tokens": config.tokens, "max_new_tokens": config.tokens}
    tokens = model.generate(
        **inputs.to(config.device), do_sample=True, temperature=config.temperature, top_k=0, **length
    )
    texts = tokenizer.batch_decode(tokens[:, -config.tokens :])
    Path(HydraConfig.get().runtime.output_dir, "results.json").write_text(json.dumps(texts))


if __name__ == "__main__":
    job()
