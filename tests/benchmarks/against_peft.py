"""task=train beside PEFT, on one checkpoint and the same batches of 512-token examples, in one run.

    python -m tests.benchmarks.against_peft model.source=random:1b [key=value ...]

PEFT recomputes its layers too. It runs in float32 on the CPU if we do, and otherwise in bfloat16 on CUDA.
"""

import argparse
import json
import random
import string
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import doppler_engine as de
from tests.benchmarks.against_transformers import export_random
from tests.support import runs
from tests.support.tiny import resolved

TOKENS, STEPS = 512, 6


def tokens_per_second(batches, take_step):
    """The median, after a step of warm-up."""
    rates = []
    for batch in batches:
        started = time.perf_counter()
        take_step(batch)
        rates.append(len(batch) * TOKENS / (time.perf_counter() - started))
    return median(rates[1:])


def time_peft(folder, config, batches):
    on_cpu, lora = config.backend.name == "numpy", config.task.lora
    if on_cpu:
        torch.set_num_threads(config.backend.threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32 if on_cpu else torch.bfloat16)
    model.to("cpu" if on_cpu else "cuda").gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules))
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights)

    def take_step(batch):
        token_ids = torch.tensor([example.token_ids[:-1].tolist() for example in batch], device=model.device)
        model(input_ids=token_ids, labels=token_ids).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for the device

    return tokens_per_second(batches, take_step), None if on_cpu else torch.cuda.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    with tempfile.TemporaryDirectory() as scratch:
        letters = random.Random(0)
        texts = (" ".join(letters.choices(string.ascii_letters, k=2 * TOKENS)) for _ in range(16 * STEPS))
        (data := Path(scratch, "data.jsonl")).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        sizes = [f"task.max_seq_len={TOKENS + 1}", "task.truncate=true", f"task.max_steps={STEPS}"]
        overrides = ["task=train", f"task.data='{data}'", "task.validation=null", *sizes]
        with runs.loaded(de.load_config(None, [*overrides, *parser.parse_args().overrides])) as task:
            batches = [task.schedule.examples(step + 1) for step in range(STEPS)]
            assert {example.computed for batch in batches for example in batch} == {TOKENS}
            steps = task.run(range(STEPS), None)
            ours = tokens_per_second(batches, lambda batch: next(steps)), task.trainer.memory.device_bytes
        source = task.config.model.source
        setup = resolved(de.load_config(None, ["task=bench", f"model.source='{source}'", "backend=numpy"]))
        folder = export_random(setup, Path(scratch)) if source.startswith("random:") else setup.checkpoint.folder.path
        theirs = time_peft(folder, task.config, batches)
    print(f"{source} on {task.trainer.device.name}; rank {task.config.task.lora.rank}, {len(batches[0])} x {TOKENS}")
    for name, (speed, memory) in {"doppler": ours, "PEFT": theirs}.items():
        print(f"{name:<10}{speed:>10,.0f} tokens/s" + (f"{memory / 2**20:>10,.0f} MiB" if memory else ""))


if __name__ == "__main__":
    main()
