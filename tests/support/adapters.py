"""Random LoRA adapters for tiny checkpoints, as PEFT would have saved them."""

from pathlib import Path

import numpy as np

from tests.support import tiny

ALL = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def matrices(seed=0, rank=4, targets=ALL, settings=tiny.SETTINGS):
    """A and B of each module of a tiny Llama."""
    found = {}
    for index, (name, weight) in enumerate(tiny.random_tensors(settings).items()):
        module, _, kind = name.rpartition(".")
        if kind == "weight" and module.endswith(tuple(targets)):
            a, b = (
                tiny.uniform([seed, index, 0], rank, weight.shape[1]),
                tiny.uniform([seed, index, 1], len(weight), rank),
            )
            found[module] = a / np.float32(weight.shape[1] ** 0.5), b / np.float32(2)
    return found


def write_peft(folder, seed=0, rank=4, targets=ALL, edit=None, dtype="F32", model=tiny.SETTINGS, **settings):
    """`settings` go into adapter_config.json, and `edit` may alter the tensors. Returns the absolute path."""
    (folder := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": matrix
        for module, both in matrices(seed, rank, targets, model).items()
        for half, matrix in zip("AB", both, strict=True)
    }
    if edit:
        edit(tensors)
    tiny.write_safetensors(folder / "adapter_model.safetensors", tensors, dtype)
    common = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(targets)}
    tiny.write_json(folder / "adapter_config.json", common | settings)
    return folder


def using(*adapters):
    """The override for some sources, each alone or with its scale."""
    uses = (each if isinstance(each, tuple) else (each, 1.0) for each in adapters)
    return "adapters=[" + ",".join(f"{{source:'{source}',scale:{scale}}}" for source, scale in uses) + "]"
