"""What can be kept of a job's folder. It is decided by content, never by name or time."""

from pathlib import Path

from doppler_engine.config.root import Config
from doppler_engine.config.save import config_sha256
from doppler_engine.errors import InputError
from doppler_engine.experiments import store as files
from doppler_engine.experiments.receipt import Receipt
from doppler_engine.experiments.resume import is_same_work, keep_whole_lines, unfinished_receipt
from doppler_engine.experiments.sweep.record import set_aside
from doppler_engine.experiments.workbench import Workbench


def staleness(bench: Workbench, folder: Path, config: Config) -> list[str] | None:
    """Why a finished run no longer stands for `config`: empty if it does, and None if there is no finished run."""
    try:
        run = files.StoredRun(folder)
    except InputError:
        return None
    try:
        reasons = [f"{folder / name} was edited" for name in run.edited_files()]
        if run.receipt["requested_sha256"] != config_sha256(config):
            reasons.append(f"{folder} holds a run of another config")
    except InputError as error:
        return [str(error)]
    return reasons + bench.changed_files(run.receipt)


def salvage(sweep: Path, folder: Path, config: Config, receipt: Receipt) -> int:
    """How many results stay of an unfinished attempt at the very same work. Anything else is set aside."""
    earlier = unfinished_receipt(folder)
    # What probes saved is not in step with the results, so such a job starts over.
    kept = keep_whole_lines(folder) if earlier and is_same_work(earlier, receipt) and not files.probes_of(config) else 0
    if not kept:
        set_aside(sweep, folder)
    return kept
