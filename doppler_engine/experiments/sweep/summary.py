"""summary.jsonl and summary.csv: a row for each job, with its swept values and metrics."""

import csv
import io
import json
from typing import Any

from doppler_engine.errors import InputError
from doppler_engine.experiments.folder import StoredRun
from doppler_engine.experiments.sweep.record import Job, SweepRecord, error_in
from doppler_engine.storage import write_text

SummaryRow = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def summary_row(sweep: SweepRecord, job: Job) -> SummaryRow:
    """From the job's folder as it is now."""
    row = {"job": job.number, "status": "not run", "error": None, **job.values}
    if (error := error_in(sweep.folder(job))) is not None:
        return row | {"status": "failed", "error": error}
    try:
        return row | {"status": "complete"} | StoredRun(sweep.folder(job)).scalar_metrics
    except InputError:
        return row


def write_summary(sweep: SweepRecord, rows: list[SummaryRow]) -> None:
    write_text(sweep.path / "summary.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = io.StringIO()
    csv.writer(table).writerows([map(_cell, columns), *([_cell(row.get(name)) for name in columns] for row in rows)])
    write_text(sweep.path / "summary.csv", table.getvalue())


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value
