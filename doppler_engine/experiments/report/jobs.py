"""A sweep's job table, and its failures."""

from collections.abc import Sequence
from dataclasses import dataclass

from doppler_engine.experiments.report.metrics import grouped
from doppler_engine.experiments.report.values import TableRow, is_number

MOST_JOBS = 5000
MOST_ERRORS = 50


@dataclass(frozen=True)
class JobTable:
    rows: Sequence[TableRow]
    total: int
    numeric_keys: set[str]


@dataclass(frozen=True)
class Failures:
    """Each error comes with the jobs that ended in it."""

    errors: list[tuple[str, list[int]]]
    total: int


def job_table(keys: Sequence[str], rows: Sequence[TableRow]) -> JobTable:
    shown = rows[:MOST_JOBS]
    numeric = {key for key in keys if all(row.get(key) is None or is_number(row[key]) for row in shown)}
    return JobTable(shown, len(rows), numeric)


def failures(rows: Sequence[TableRow]) -> Failures:
    groups = grouped((row for row in rows if row["status"] == "failed"), ["error"])
    errors = [(group[0]["error"] or "", [row["job"] for row in group]) for group in groups[:MOST_ERRORS]]
    return Failures(errors, len(groups))
