"""Memory over 100 loads and 10,000 decode steps. The GPU's figure needs nvidia-smi, and a GPU to itself.

python -m tests.benchmarks.memory_soak backend=wgpu model.source=random:1b
"""

import gc
import shutil
import subprocess
import sys

import psutil

import doppler_engine as de
from tests.benchmarks.gpu_memory import MIB, QUERY

LOADS, ROUNDS, STEPS = 100, 100, 100
STOCK = ["model.source=random:135m", "sampling.temperature=1.0", "sampling.stop_token_ids=[]"]


def show(label, uses_gpu):
    gc.collect()
    figures = [f"host {psutil.Process().memory_info().rss / MIB:,.1f} MiB"]
    if uses_gpu:
        import wgpu

        figures.append(f"{wgpu.diagnostics.wgpu_native_counts.get_dict()['Buffer']['count']} buffers")
        if shutil.which(QUERY[0]):
            figures.append(f"GPU {int(subprocess.check_output(QUERY)):,} MiB")
    print(f"{label:<24}{', '.join(figures)}", flush=True)


def generate(engine, number):
    """The first token comes from the prompt's own step."""
    [result] = engine.generate([{"token_ids": [1 + number, 2, 3]}])
    return len(result.token_ids) - 1


def main(overrides):
    brief, long = (
        de.load_config(None, [*STOCK, *overrides, f"sampling.max_tokens={steps + 1}"]) for steps in (1, STEPS)
    )
    for load in range(1, LOADS + 1):
        with de.Engine(brief) as engine:
            generate(engine, load)
            uses_gpu = engine.config.backend.name == "wgpu"
        del engine
        if load == 1 or load % 20 == 0:
            show(f"after {load} loads", uses_gpu)
    with de.Engine(long) as engine:
        steps = 0
        for number in range(1, ROUNDS + 1):
            steps += generate(engine, number)
            if number == 1 or number % 20 == 0:
                show(f"after {steps:,} steps", uses_gpu)


if __name__ == "__main__":
    main(sys.argv[1:])
