"""The baseline of against_hooks: each head patched by a hook, with all prompts in one batch. It prints the effects."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.inference_mode()
def main(source, *files):
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
    clean, corrupted = ([json.loads(line) for line in Path(file).read_text().splitlines()] for file in files)
    choices = torch.tensor([[tokenizer.encode(text)[0] for text in record["choices"]] for record in clean])
    clean, corrupted = (torch.tensor([tokenizer.encode(each["context"]) for each in own]) for own in (clean, corrupted))
    outputs, heads = [block.attn.c_proj for block in model.transformer.h], model.config.n_head

    def logit_difference(tokens):
        right, wrong = model(tokens, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, choices).T
        return (right - wrong).mean().item()

    def patch(head, rows, module, inputs):
        inputs[0][:, -1].unflatten(1, (heads, -1))[:, head] = rows.unflatten(1, (heads, -1))[:, head]

    saved, effects = [], []
    hooks = [each.register_forward_pre_hook(lambda _, inputs: saved.append(inputs[0][:, -1])) for each in outputs]
    logit_difference(clean)
    for hook in hooks:
        hook.remove()
    for module, rows in zip(outputs, saved, strict=True):
        for head in range(heads):
            with module.register_forward_pre_hook(partial(patch, head, rows)):
                effects.append(logit_difference(corrupted))
    print(json.dumps(effects))


if __name__ == "__main__":
    main(*sys.argv[1:])
