"""`doppler report`"""

from pathlib import Path

from doppler_engine.experiments.report.page import run_report, sweep_report
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord, is_sweep, summary_row
from doppler_engine.storage import write_text


def write_report(folder: Path) -> Path:
    """A sweep is read from its jobs' folders, so one that is still running can be reported on too."""
    folder = folder.resolve()
    if is_sweep(folder):
        sweep = SweepRecord.open(folder)
        page = sweep_report(folder, sweep.space.keys, [summary_row(sweep, job) for job in sweep.jobs])
    else:
        page = run_report(StoredRun(folder))
    write_text(folder / "report.html", page)
    return folder / "report.html"
