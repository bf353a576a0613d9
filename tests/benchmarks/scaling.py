"""Peak memory and time of `doppler` at ten times the prompts, and at ten times the jobs. The model is tiny, so that
all but the engine's own bookkeeping is small. Needs a Unix.

python -m tests.benchmarks.scaling
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support import tiny

PROMPTS = (10_000, 100_000)
JOBS = (50, 500)
DOPPLER = "from doppler_engine.cli.main import main; raise SystemExit(main())"
TASKS = {
    "generate": ("prompt", ["task.chat=true", "sampling.max_tokens=2"]),
    "score": ("text", ["task=score", "task.window=256", "task.stride=100"]),
}
SMALLEST = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 24}


def measure(name, count, folder, arguments):
    """In a process of its own, so that the peak is this run's."""
    log = folder / "log"
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    quiet.append((os.POSIX_SPAWN_OPEN, 2, log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    command = [sys.executable, "-c", DOPPLER, *arguments, f"output.dir='{folder / f'{name}-{count}'}'"]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    assert not status, log.read_text()
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{name:<10}{count:>8,}{peak:>8.0f} MiB{seconds:>8.1f} s{cpu:>8.1f} s of CPU", flush=True)


def main(folder):
    model = [*tiny.overrides(tiny.write_checkpoint(folder / "model", **SMALLEST)), "backend.threads=1"]
    for name, (field, overrides) in TASKS.items():
        for count in PROMPTS:
            with (prompts := folder / "prompts.jsonl").open("w") as file:
                file.writelines(json.dumps({"id": f"q{n}", field: f"Is {n:06} odd?"}) + "\n" for n in range(count))
            measure(name, count, folder, ["run", *overrides, *model, f"task.prompts='{prompts}'"])
    for count in JOBS:
        sweep = [f"seed=range({count})", "sampling.temperature=1", "sampling.max_tokens=2", "task.prompts=[Hi]"]
        measure("sweep", count, folder, ["sweep", *model, *sweep])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
