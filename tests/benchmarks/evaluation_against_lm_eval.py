"""100 rows of OpenBookQA and 20 of GSM8K five-shot on the CPU, beside lm-evaluation-harness on Transformers in float32.

python -m tests.benchmarks.evaluation_against_lm_eval FOLDER [BATCH_SIZE ...]

FOLDER has the authors' openbookqa.jsonl, gsm8k_test.jsonl and gsm8k_train.jsonl. Each evaluation is timed as a whole
process, the harness's at each batch size. It needs tests/oracle/requirements.txt, and fails if a prompt or an answer
differs, or if we take more than half of the harness's best time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import doppler_engine as de
from tests.support import harness
from tests.support.benchmarks import write_repository
from tests.support.processes import compile_package
from tests.support.published import write_config

LIMITS = {"openbookqa": 100, "gsm8k": 20}
BATCH_SIZES = (1, 4, 20, 64)
DOPPLER = [sys.executable, "-c", "import sys; from doppler_engine.cli.main import main; sys.exit(main())"]


def timed(label, command):
    started, before = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    wall, cpu = time.perf_counter() - started, sum(os.times()[2:4]) - before
    print(f"{label:<40}{wall:7.1f} s, {cpu:7.1f} s of CPU", flush=True)
    return wall, cpu


def in_hub_layout(files, name):
    def read(file):
        return list(map(json.loads, (files / file).read_text(encoding="utf-8").splitlines()))

    if name == "gsm8k":
        return {"train": read("gsm8k_train.jsonl"), "test": read("gsm8k_test.jsonl")}
    rows = [
        {
            "question_stem": row["question"]["stem"],
            "choices": {key: [choice[key] for choice in row["question"]["choices"]] for key in ("text", "label")},
            "answerKey": row["answerKey"],
        }
        for row in read("openbookqa.jsonl")
    ]
    return dict.fromkeys(("train", "validation", "test"), rows)


def assert_same(run, found):
    pairs = list(zip(run.results, found["questions"], strict=True))
    if run.config.task.choices:
        gap = 0
        for row, question in pairs:
            assert [[row.prompt, choice] for choice in row.choices] == question["arguments"]
            totals = [total for total, _ in question["filtered_resps"]]
            assert (row.answer, row.correct) == (totals.index(max(totals)), question["acc"])
            gap = max(gap, *(abs(own - other) for own, other in zip(row.choice_logprobs, totals, strict=True)))
        figures = {"accuracy": "acc,none", "accuracy_per_character": "acc_norm,none"}
        detail = f"log-probabilities within {gap:.1e}"
    else:
        for row, question in pairs:
            assert (row.prompt, row.text) == (question["arguments"][0][0], question["resps"][0][0])
            assert row.correct == question["exact_match"]
        figures, detail = {"accuracy": "exact_match,flexible-extract"}, "the same texts"
    assert all(abs(run.metrics[ours] - found["figures"][theirs]) < 1e-9 for ours, theirs in figures.items())
    shown = ", ".join(f"{name} {run.metrics[name]:.2f}" for name in figures)
    print(f"  the same prompts and answers; {detail}; {shown} in both")


def compare(scratch, files, name, batch_sizes):
    """Our wall and CPU seconds, and those of the harness's fastest run."""
    limit, config = LIMITS[name], write_config(scratch / f"{name}.yml", name, files)
    settings = ["backend=numpy", "kv_cache.dtype=f32", f"task.data.limit={limit}", f"output.dir={scratch / name}"]
    ours, theirs = timed(f"{name}, doppler", [*DOPPLER, "run", config, *settings]), []
    run = de.load(scratch / name)
    print(f"  {run.metrics['prompt_tokens']:,} prompt tokens computed, {run.metrics['cached_prompt_tokens']:,} shared")
    (tasks := scratch / f"{name}-harness").mkdir()
    harness.write_task(tasks, name, write_repository(tasks / "data", "main", in_hub_layout(files, name)))
    requests = limit * (4 if run.config.task.choices else 1)
    for size in sorted({min(size, requests) for size in batch_sizes}):
        command = [sys.executable, "-m", harness.__name__, tasks, name, size, limit]
        theirs.append(timed(f"{name}, harness at batch size {size}", command))
        assert_same(run, json.loads((tasks / f"{name}.json").read_text()))
    return *ours, *min(theirs)


def main(folder, *batch_sizes):
    compile_package()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = list(map(int, batch_sizes)) or BATCH_SIZES
        times = {name: compare(Path(scratch), Path(folder).absolute(), name, sizes) for name in LIMITS}
    times["both"] = list(map(sum, zip(*times.values(), strict=True)))
    for name, (wall, cpu, their_wall, their_cpu) in times.items():
        print(f"{name}: {wall / their_wall:.2f} of the harness's time, and {cpu / their_cpu:.2f} of its CPU time")
    assert times["both"][0] <= times["both"][2] / 2


if __name__ == "__main__":
    main(*sys.argv[1:])
