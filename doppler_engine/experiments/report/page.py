"""The page of a run, and the page of a sweep."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from doppler_engine.config.save import config_yaml
from doppler_engine.experiments.report.jobs import failures, job_table
from doppler_engine.experiments.report.metrics import metrics_of
from doppler_engine.experiments.report.plots import panels
from doppler_engine.experiments.report.render import render
from doppler_engine.experiments.report.samples import run_samples, sweep_samples
from doppler_engine.experiments.report.sections import task_section
from doppler_engine.experiments.report.values import TableRow
from doppler_engine.experiments.store import StoredRun


def run_report(run: StoredRun) -> str:
    return render(
        "run.html",
        name=run.path.resolve().name,
        run=run,
        config=config_yaml(run.config),
        repeat_metrics=metrics_of(run.metrics.get("repeats", [])),
        section=task_section(run),
        samples=run_samples(run),
        **_quality_and_cost([run.metrics], ()),
    )


def sweep_report(path: Path, keys: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    """`keys` are the swept config keys, and `rows` the lines of summary.jsonl."""
    complete = [row for row in rows if row["status"] == "complete"]
    return render(
        "sweep.html",
        name=path.resolve().name,
        keys=keys,
        statuses=Counter(row["status"] for row in rows),
        table=job_table(keys, rows),
        failures=failures(rows),
        panels=panels(keys, complete),
        samples=sweep_samples(path, keys, complete),
        **_quality_and_cost(complete, keys),
    )


def _quality_and_cost(rows: Sequence[TableRow], keys: Sequence[str]) -> dict[str, Any]:
    metrics = metrics_of(rows, keys)
    return {
        "quality": [metric for metric in metrics if metric.is_quality],
        "cost": [metric for metric in metrics if not metric.is_quality],
    }
