"""The peak memory of compare, report, export and pack on a sweep of two jobs with 10,000 and 100,000 rows each.

python -m tests.benchmarks.comparison_memory

A tiny model's row is repeated under new ids, with random grades. It fails if a question costs over 400 bytes.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import doppler_engine as de
from doppler_engine.experiments.store import completed
from tests.support import tiny

COUNTS = (10_000, 100_000)
COMMANDS = ("compare s/0 s/1", "compare s", "report s", "export s r.csv", "export s r.parquet", "pack s s.zip")
# The system's own figure for a child would start from its parent's size.
MEASURED = """
import re, sys
from doppler_engine.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def lengthen(folder, count):
    draw = random.Random(folder.name).random
    with (folder / "results.jsonl").open() as file:
        row = json.loads(file.readline())
    with (folder / "results.jsonl").open("w") as file:
        file.writelines(json.dumps(row | {"id": f"row-{n}", "correct": draw() < 0.5}) + "\n" for n in range(count))
    tiny.write_json(folder / "receipt.json", completed(json.loads((folder / "receipt.json").read_text()), folder))


def peak_bytes(command):
    done = subprocess.run([sys.executable, "-c", MEASURED, *command.split()], check=True, capture_output=True)
    return int(done.stdout.split()[-1]) * 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        (model := Path("model").absolute()).mkdir()
        prompts = tiny.write_records([{"prompt": "What is the capital of France?", "expected": "Paris"}])
        settings = [*tiny.overrides(tiny.write_checkpoint(model)), prompts, "task.match=exact"]
        sweep = de.sweep(None, [*settings, "sampling.max_tokens=3,4", "output.dir=s"])
        peaks = {command: [] for command in COMMANDS}
        for count in COUNTS:
            for run in sweep.runs.values():
                lengthen(run.dir, count)
            for command in COMMANDS:
                peaks[command].append(peak_bytes(command))
    costs = {command: (large - small) / (COUNTS[1] - COUNTS[0]) for command, (small, large) in peaks.items()}
    for command, (small, large) in peaks.items():
        print(f"{command:<20}{small / 2**20:5.0f} MiB {large / 2**20:5.0f} MiB {costs[command]:5.0f} bytes a question")
    assert max(costs.values()) <= 400


if __name__ == "__main__":
    main()
