"""`doppler export`: the rows of a run or a sweep as one flat table. They stream through, and are never all held."""

import csv
import json
import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.errors import InputError
from doppler_engine.experiments.store import RESULTS, StoredRun, refuse_to_replace
from doppler_engine.experiments.sweep.record import SweepRecord, csv_cell, is_sweep, job_run, summary_row
from doppler_engine.storage import drafted

log = logging.getLogger(__name__)

FlatRow = dict[str, Any]
Rows = Callable[[], Iterator[FlatRow]]  # a table's columns are known only after one pass
_ROW_GROUP = 2000


def flattened(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if value and isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def export_rows(folder: Path, target: Path) -> int:
    """Returns the number of rows."""
    if not (write := _WRITERS.get(target.suffix.lower())):
        raise InputError(f"{target} must end in {', '.join(_WRITERS)}, which says how to write it")
    if write is _write_parquet and not find_spec("pyarrow"):
        raise InputError(f"{target} needs pyarrow; run: pip install 'doppler-engine[parquet]'")
    runs = _labelled_runs(folder)
    refuse_to_replace(target, folder, [run for _, run in runs])
    for _, run in runs:
        if run.has_edited_results():
            log.warning("%s was changed after the run, so its rows may not fit the metrics", run.path / RESULTS)
    count = 0

    def rows() -> Iterator[FlatRow]:
        nonlocal count
        count = 0
        for labels, run in runs:
            for row in run.results():
                count += 1
                yield labels | dict(flattened(vars(row)))

    with drafted(target) as draft:
        write(rows, draft)
    return count


def _labelled_runs(folder: Path) -> list[tuple[FlatRow, StoredRun]]:
    if not is_sweep(folder):
        return [({}, StoredRun(folder))]
    sweep = SweepRecord.open(folder)
    complete = {job.number for job in sweep.jobs if summary_row(sweep, job)["status"] == "complete"}
    if not complete:
        raise InputError(f"the sweep in {folder} has no complete job")
    if left_out := [str(job.number) for job in sweep.jobs if job.number not in complete]:
        log.warning("these jobs are not complete, and have no rows: %s", ", ".join(left_out))
    return [({"job": number, **sweep.jobs[number].values}, job_run(sweep, number)) for number in sorted(complete)]


def _write_jsonl(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows())


def _write_csv(rows: Rows, path: Path) -> None:
    columns = list(dict.fromkeys(name for row in rows() for name in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(csv_cell, columns))
        writer.writerows([csv_cell(row.get(name)) for name in columns] for row in rows())


def _write_parquet(rows: Rows, path: Path) -> None:
    """A column of scalars, or of lists of them, keeps its type. Any other holds text, or JSON as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    seen: dict[str, set[str]] = {}
    for row in rows():
        for name, value in row.items():
            seen.setdefault(name, set()).update(_kinds(value))
    scalars = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "str": pa.string()}
    types = {}
    for name, kinds in seen.items():
        depth = "list of " * ("list" in kinds)
        items = kinds - {"list"} - ({f"{depth}int"} if f"{depth}float" in kinds else set())
        for kind, scalar in scalars.items():
            if items == {depth + kind}:
                types[name] = pa.list_(scalar) if depth else scalar
    schema, stream = pa.schema({name: types.get(name, pa.string()) for name in seen}), rows()
    with pq.ParquetWriter(path, schema) as writer:
        while batch := list(islice(stream, _ROW_GROUP)):
            columns = {
                name: [row.get(name) if name in types else _text(row.get(name)) for row in batch] for name in seen
            }
            writer.write_table(pa.table(columns, schema))


def _kinds(value: Any) -> set[str]:
    if isinstance(value, list):
        return {"list", *(f"list of {_kind(item)}" for item in value if item is not None)}
    return set() if value is None else {_kind(value)}


def _kind(value: Any) -> str:
    return "long int" if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63 else type(value).__name__


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_WRITERS = {".csv": _write_csv, ".jsonl": _write_jsonl, ".parquet": _write_parquet}
