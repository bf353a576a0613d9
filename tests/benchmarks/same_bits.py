"""Whether the CPU and each driver of the GPU write the same results at full size: 8 samples of 256 tokens.

python -m tests.benchmarks.same_bits [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

import doppler_engine as de
from doppler_engine.loading.allocation import cuda_cards

SAMPLED = ["task.chat=false", "task.samples=8", "sampling.max_tokens=256", "sampling.stop_token_ids=[]"]
SAMPLED += ["sampling.temperature=0.8", "sampling.top_p=0.95", "sampling.top_logprobs=3"]


def main(*overrides):
    with tempfile.TemporaryDirectory() as scratch:
        backends, written = ["numpy", "wgpu", *["cuda"] * bool(cuda_cards()[0])], set()
        for backend in backends:
            changes = [*SAMPLED, f"backend={backend}", f"output.dir={Path(scratch, backend)}", *overrides]
            run = de.run(de.load_config(None, changes))
            written.add((run.dir / "results.jsonl").read_bytes())
    verdict = "identical" if len(written) == 1 else "DIFFERENT"
    print(f"{run.metrics['generated_tokens']} tokens on {', '.join(backends)}: {verdict}")
    return len(written) > 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
