"""Reading sweep folders."""

import json
from pathlib import Path

SAMPLED = ["sampling.temperature=1.0", "task.prompts=[one,two,three]"]


def summary(folder):
    return [json.loads(line) for line in Path(folder, "summary.jsonl").read_bytes().splitlines()]


def column(folder, name):
    return [row.get(name) for row in summary(folder)]


def results(folder):
    """The bytes of each job's results."""
    return [Path(folder, str(row["job"]), "results.jsonl").read_bytes() for row in summary(folder)]
