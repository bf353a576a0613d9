"""What can be kept of a job's folder. It is decided by content, never by name or time."""

import json
from pathlib import Path

from doppler_engine.config.save import config_sha256
from doppler_engine.config.views import Config
from doppler_engine.errors import InputError
from doppler_engine.experiments import folder as files
from doppler_engine.experiments.files import writing
from doppler_engine.experiments.receipt import Receipt
from doppler_engine.experiments.sweep.record import set_aside
from doppler_engine.experiments.workbench import Workbench
from doppler_engine.textfile import read_json_object

_SAME_WORK = ("config_sha256", "files", "kernels", "packages", "device")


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
    """Leave only the whole lines that an unfinished attempt at the very same work wrote, and count them."""
    partial, published = folder / files.PARTIAL_RESULTS, folder / files.RESULTS
    kept = 0
    with writing(folder):
        # What probes saved is not in step with the results, so such a job starts over.
        if _was_same_work(folder, receipt) and not config.diagnostics.probes:
            if published.is_file():
                published.replace(partial)
            kept = _trim_to_whole_lines(partial) if partial.is_file() else 0
        if not kept:
            set_aside(sweep, folder)
            return 0
        for name in (files.METRICS, files.RECEIPT):
            (folder / name).unlink(missing_ok=True)
    return kept


def _was_same_work(folder: Path, receipt: Receipt) -> bool:
    for name in (files.RECEIPT, files.PARTIAL_RECEIPT):
        try:
            earlier = read_json_object(folder / name)
        except InputError:
            continue
        return earlier.get("status") != "complete" and all(earlier.get(key) == receipt[key] for key in _SAME_WORK)
    return False


def _trim_to_whole_lines(path: Path) -> int:
    lines = size = 0
    with path.open("r+b") as file:
        for line in file:
            try:
                json.loads(line)
            except ValueError:
                break
            if line.endswith(b"\n"):
                lines, size = lines + 1, size + len(line)
        file.truncate(size)
    return lines
