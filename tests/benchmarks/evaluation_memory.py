"""The peak memory of evaluating 10,000 and 100,000 rows with a tiny model, each in a process of its own.

python -m tests.benchmarks.evaluation_memory [jsonl|json|parquet] [key=value ...]

It fails if the larger needs a tenth more.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tests.benchmarks.evaluation_against_lm_eval import DOPPLER
from tests.support import tiny

TASK = [
    "task=evaluate",
    "task.prompt='{{ n }}'",
    "task.target='{{ n % 7 }}'",
    "task.by='n % 50'",
    "task.data.shuffle=true",
]


def write_rows(path, count):
    rows = [{"id": f"row-{n}", "n": n, "unused": f"{n} words " * 30} for n in range(count)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def main(kind="jsonl", *overrides):
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        (model := Path(scratch, "model")).mkdir()
        settings = [*TASK, *tiny.overrides(tiny.write_checkpoint(model)), "sampling.max_tokens=1", *overrides]
        for count in (10_000, 100_000):
            write_rows(data := Path(scratch, f"rows.{kind}"), count)
            folder = Path(scratch, str(count))
            command = [*DOPPLER, "run", *settings, f"task.data.source={data}", f"output.dir={folder}"]
            subprocess.run(command, check=True, capture_output=True)
            peaks.append(json.loads((folder / "metrics.json").read_text())["peak_host_bytes"])
            print(f"{count:>7,} rows: {peaks[-1] / 2**20:.1f} MiB", flush=True)
    assert peaks[1] <= 1.1 * peaks[0]


if __name__ == "__main__":
    main(*sys.argv[1:])
