"""The sweep over GPT-2's 144 heads beside Transformers with hooks, on the CPU, each timed as whole processes.

python -m tests.benchmarks.against_hooks
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import doppler_engine as de
from doppler_engine.bundled import CONF
from tests.support.processes import compile_package

DOPPLER = ["-c", "import sys; from doppler_engine.cli.main import main; sys.exit(main())"]


def timed(*commands):
    """Wall seconds, CPU seconds, and what the last one printed."""
    started, before = time.perf_counter(), os.times()
    for command in commands:
        process = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=False)
        if process.returncode:
            sys.exit(process.stderr)
    return time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4]), process.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the run and the sweep")
    parser.add_argument("--threads", type=int, help="for both; without it, each decides")
    options = parser.parse_args()
    compile_package()
    config = de.load_config(None, ["experiment=ioi_clean"]).model
    model = snapshot_download(
        config.source, revision=config.revision, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
    )
    common = ["backend=numpy", f"backend.threads={options.threads or 'auto'}"]
    if options.threads:
        os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        clean, heads = ((options.keep or Path(scratch)).absolute() / name for name in ("clean", "heads"))
        *ours, _ = timed(  # the clean run goes without its lens, which the baseline lacks
            [*DOPPLER, "run", "experiment=ioi_clean", "~diagnostics.probes.2", *common, f"output.dir={clean}"],
            [
                *DOPPLER,
                "sweep",
                "experiment=ioi_heads",
                *common,
                f"interventions.0.source.run={clean}",
                f"output.dir={heads}",
            ],
        )
        own = np.array(
            [json.loads(line)["logit_difference"] for line in (heads / "summary.jsonl").read_text().splitlines()]
        )
    prompts = (CONF / "experiment" / "data" / f"ioi_{name}.jsonl" for name in ("clean", "corrupted"))
    *theirs, printed = timed([Path(__file__).with_name("transformers_patching_job.py"), model, *prompts])
    for name, (wall, cpu) in (("doppler", ours), ("Transformers with hooks", theirs)):
        print(f"{name}: {wall:.1f} s, and {cpu:.1f} s of CPU time")
    gap = np.abs(own - json.loads(printed)).max()
    print(f"{theirs[0] / ours[0]:.2f} times as fast; the effects differ by {gap:.1e} at most")
    ranked = [f"{job // 12}.{job % 12} ({own[job] - np.median(own):+.2f})" for job in np.argsort(own)]
    print(f"for the right name: {', '.join(ranked[:-6:-1])}; against it: {', '.join(ranked[:3])}")


if __name__ == "__main__":
    main()
