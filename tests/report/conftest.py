from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.experiments.report.page import run_report, sweep_report
from doppler_engine.experiments.store import StoredRun
from tests.report.sweeps import HOSTILE, row, run_job
from tests.support import tiny
from tests.support.graded import write_graded


@pytest.fixture
def hostile_sweep(configure):
    """A page with markup as an id, a prompt, an answer, a swept value and an error. Job 3 failed."""
    prompts = tiny.write_records([{"id": HOSTILE, "prompt": HOSTILE, "expected": HOSTILE}])
    rows = [
        run_job(configure, "sweep", job, {"sampling.max_tokens": most}, prompts, "task.match=exact") | {"note": HOSTILE}
        for job, most in enumerate([10, 2, 9])
    ]
    rows.append(row(3, "failed", HOSTILE, **{"sampling.max_tokens": 100, "note": [HOSTILE]}))
    rows[0]["note"] += "!"
    return sweep_report(Path("sweep"), ["sampling.max_tokens", "note"], rows, {})


@pytest.fixture
def hostile_run(checkpoints):
    """A page whose shaded tokens spell markup."""
    texts = tiny.write_records([{"id": HOSTILE, "text": HOSTILE}])
    return run_report(StoredRun(de.run(tiny.score_config(checkpoints("plain"), texts)).dir))


@pytest.fixture
def graded_sweep(experiment):
    """The folder of two wordings by two token limits. One wording is far better, and the limit does nothing."""
    write_graded("good.jsonl", "1111111111111100", HOSTILE)
    write_graded("bad.jsonl", "1100000000000001", HOSTILE)
    overrides = ["task.prompts=good.jsonl,bad.jsonl", "sampling.max_tokens=1,2", "task.match=regex"]
    return de.sweep(experiment, overrides).dir
