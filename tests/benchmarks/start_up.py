"""How long whole processes take: `--help`, `check`, and a run up to its first token, with warm caches.

python -m tests.benchmarks.start_up [SHAPE]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import doppler_engine as de
from tests.benchmarks.against_transformers import export_random
from tests.support import tiny
from tests.support.processes import compile_package

MAIN = "import sys; from doppler_engine.cli.main import main; sys.exit(main())"


def seconds_to_output(arguments):
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", MAIN, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        errors = process.communicate()[1]
    assert not process.returncode, errors.decode()
    return seconds


def main(shape="1b"):
    compile_package()
    with tempfile.TemporaryDirectory() as scratch:
        tiny.write_small_files(folder := Path(scratch, "model"), {})
        export_random(tiny.resolved(de.load_config(None, [f"model.source=random:{shape}", "backend=numpy"])), folder)
        # The bias makes the first token a letter, which is printed at once.
        run = ["run", f"model.source={folder}", "sampling.max_tokens=2", "sampling.logit_bias={65:100}"]
        commands = {"--help": ["--help"], "check": ["check"], "first token": run}
        for name, arguments in commands.items():
            folders = ([f"output.dir={scratch}/{number}"] * (arguments is run) for number in range(4))
            cold, *warm = (seconds_to_output(arguments + output) for output in folders)
            print(f"{name:<12}{median(warm):>6.2f} s (the first time, {cold:.2f} s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
