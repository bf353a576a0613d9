"""`doppler report`: the page of a run or of a sweep, with its style and script inside it."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from doppler_engine.config.load import config_yaml
from doppler_engine.config.root import Config
from doppler_engine.errors import InputError
from doppler_engine.experiments import values
from doppler_engine.experiments.comparison import p_text, rank_sweep
from doppler_engine.experiments.question_table import CompareOptions, NothingToCompareError
from doppler_engine.experiments.report.layer_maps import lens_maps
from doppler_engine.experiments.report.metrics import Described, has_intervals, metrics_of
from doppler_engine.experiments.report.plots import curve_plot, panels
from doppler_engine.experiments.report.ranking import RankingView
from doppler_engine.experiments.report.samples import SHADE_BOUNDS, run_samples, sweep_samples
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord, is_sweep, job_run, summary_row
from doppler_engine.experiments.values import Labels, TableRow, grouped, is_number
from doppler_engine.storage import write_text
from doppler_engine.tasks.task import Section, task_class
from doppler_engine.version import __version__

_TEMPLATES = Path(__file__).with_name("templates")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f]")
_FIRST_CONTROL_PICTURE = 0x2400


MOST_JOBS = 5000
MOST_ERRORS = 50


def write_report(folder: Path, metric: str | None = None, cluster: str | None = None) -> Path:
    """A sweep is read from its jobs' folders, so one that is still running can be reported on too."""
    folder = folder.resolve()
    if is_sweep(folder):
        page = _sweep_page(SweepRecord.open(folder), CompareOptions(metric, cluster, common=True))
    elif metric or cluster:
        raise InputError(f"--metric and --cluster are for a sweep's ranking, and {folder} is not a sweep")
    else:
        page = run_report(StoredRun(folder))
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _sweep_page(sweep: SweepRecord, options: CompareOptions) -> str:
    described = {name: schema for job in sweep.jobs for name, schema in job.config.spec.metrics.items()}
    rows = [summary_row(sweep, job) for job in sweep.jobs]
    rows = [row | _intervals(job_run(sweep, row["job"])) if _lacks_intervals(row) else row for row in rows]
    view, why_not = None, None
    try:
        view = RankingView(sweep, rank_sweep(sweep, options, rows))
    except InputError as error:
        if options.metric or options.cluster:
            raise
        why_not = None if isinstance(error, NothingToCompareError) else str(error)
    return sweep_report(
        sweep.path, sweep.space.keys, rows, described, view, why_not, [job.config for job in sweep.jobs]
    )


def _lacks_intervals(metrics: TableRow) -> bool:
    """Version 1 stored only standard errors."""
    return any(name.endswith("_stderr") and f"{name.removesuffix('_stderr')}_low" not in metrics for name in metrics)


def _intervals(run: StoredRun) -> dict[str, Any]:
    quality = task_class(run.config).quality(run.results())
    return {name: value for name, value in quality.items() if name.endswith(("_low", "_high"))}


def run_report(run: StoredRun) -> str:
    return render(
        "run.html",
        task_class(run.config).section(run),
        name=run.path.resolve().name,
        run=run,
        **_notes_and_tags([run.config]),
        figures=run.metrics | (_intervals(run) if _lacks_intervals(run.metrics) else {}),
        config=config_yaml(run.config),
        repeat_metrics=metrics_of(run.metrics.get("repeats", []), (), run.config.spec.metrics),
        lenses=lens_maps(run),
        samples=run_samples(run),
        **_quality_and_cost([run.metrics], (), run.config.spec.metrics),
    )


def sweep_report(
    path: Path,
    keys: Sequence[str],
    rows: Sequence[TableRow],
    described: Described,
    view: RankingView | None = None,
    why_no_view: str | None = None,
    configs: Sequence[Config[Any]] = (),
) -> str:
    """`keys` are the swept config keys, and `rows` the lines of summary.jsonl."""
    complete = [row for row in rows if row["status"] == "complete"]
    shown, failed = rows[:MOST_JOBS], grouped((row for row in rows if row["status"] == "failed"), ["error"])
    numeric = {key for key in keys if all(row.get(key) is None or is_number(row[key]) for row in shown)}
    errors = [(alike[0]["error"] or "", [row["job"] for row in alike]) for alike in failed[:MOST_ERRORS]]
    return render(
        "sweep.html",
        None,
        name=path.resolve().name,
        keys=keys,
        labels=Labels(shown, keys),
        view=view,
        **_notes_and_tags(configs),
        why_no_view=why_no_view,
        statuses=Counter(row["status"] for row in rows),
        table={"rows": shown, "total": len(rows), "numeric_keys": numeric},
        failures={"errors": errors, "total": len(failed)},
        panels=panels(keys, complete),
        samples=sweep_samples(path, keys, complete),
        **_quality_and_cost(complete, keys, described),
    )


def _notes_and_tags(configs: Sequence[Config[Any]]) -> dict[str, Any]:
    return {
        "notes": list(dict.fromkeys(config.notes for config in configs if config.notes)),
        "tags": list(dict.fromkeys(tag for config in configs for tag in config.tags)),
    }


def _quality_and_cost(rows: Sequence[TableRow], keys: Sequence[str], described: Described) -> dict[str, Any]:
    metrics = metrics_of(rows, keys, described)
    return {
        "quality": [metric for metric in metrics if metric.is_quality],
        "cost": [metric for metric in metrics if not metric.is_quality],
    }


def render(template: str, section: Section | None, **content: Any) -> str:
    # A task's template may use the macros of its neighbours, as "TASK/FILE".
    folders = [_TEMPLATES, *(section.template.parents[:2] if section else ())]
    environment = Environment(
        loader=FileSystemLoader(folders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "head": values.head,
        "tail": values.tail,
        "value": values.value_text,
        "thousands": _thousands,
        "p": p_text,
    }
    environment.globals |= {"shade_bounds": SHADE_BOUNDS, "version": __version__, "has_intervals": has_intervals}
    environment.globals |= {"curve_plot": curve_plot, "section": section}
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    # Only these two may run, so markup that slipped past the escaping could still do nothing.
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    return _printable(environment.get_template(template).render(content, style=style, script=script, policy=policy))


def _thousands(count: int) -> str:
    return f"{count:,}"


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _printable(html: str) -> str:
    """Browsers hide control characters, and UTF-8 cannot hold the lone surrogates of an undecodable path."""
    pictured = _CONTROLS.sub(lambda control: chr(_FIRST_CONTROL_PICTURE + ord(control[0])), html)
    return pictured.encode(errors="backslashreplace").decode()
