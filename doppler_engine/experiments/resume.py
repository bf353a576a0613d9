"""Going on with a run that broke off. What can be kept is decided by content, never by name or time."""

import json
from contextlib import closing
from pathlib import Path

from doppler_engine.config.load import load_config
from doppler_engine.config.root import Config
from doppler_engine.errors import InputError
from doppler_engine.experiments import compare
from doppler_engine.experiments import store as files
from doppler_engine.experiments.receipt import Receipt
from doppler_engine.experiments.run import Run, Watcher, record
from doppler_engine.experiments.sweep.record import is_sweep
from doppler_engine.experiments.workbench import Workbench
from doppler_engine.storage import writing
from doppler_engine.textfile import read_json_object

_SAME_WORK = ("config_sha256", "files", "kernels", "packages", "device")
# The saved config is resolved, so only the first attempt saw what was asked for, and decided each `auto`.
_INHERITED = ("requested_sha256", "decisions")


def saved_config(folder: Path) -> Config:
    """Of a run that can be resumed."""
    if is_sweep(folder):
        raise InputError(f"{folder} holds a sweep; use `doppler sweep --resume`")
    if (partial := folder / files.PARTIAL_RESULTS).is_file():
        with partial.open("rb") as results:
            files.claim_results(results, folder)
        if not (folder / files.CONFIG).is_file():
            raise InputError(f"the run in {folder} broke off before it began; delete the folder and start again")
    if unfinished_receipt(folder) is None:
        raise InputError(f"{folder} holds no unfinished run")
    return load_config(folder / files.CONFIG)


def resume(folder: Path, config: Config, watcher: Watcher) -> Run:
    """`doppler run --resume`. `config` is the `saved_config`."""

    def salvage(receipt: Receipt) -> int:
        # Another process may have finished it while this one was loading.
        if (earlier := unfinished_receipt(folder)) is None:
            raise InputError(f"{folder} holds no unfinished run")
        if not is_same_work(earlier, receipt):
            changes = compare.file_changes(earlier, receipt) + compare.surroundings_changes(earlier, receipt)
            if earlier["config_sha256"] != receipt["config_sha256"]:
                changes.append(f"its {files.CONFIG} was edited")
            raise InputError(f"{folder} cannot be resumed: {'; '.join(changes) or 'its files have moved'}")
        if files.probes_of(config):
            raise InputError(f"{folder} cannot be resumed: what its probes saved is not in step with its results")
        receipt.update({key: earlier[key] for key in _INHERITED})
        return keep_whole_lines(folder)

    with closing(Workbench()) as bench:
        return record(bench, config, folder.absolute(), watcher, salvage)


def unfinished_receipt(folder: Path) -> Receipt | None:
    for name in (files.RECEIPT, files.PARTIAL_RECEIPT):
        try:
            earlier = read_json_object(folder / name)
        except InputError:
            continue
        is_whole = earlier.keys() >= {*_SAME_WORK, *_INHERITED}
        return earlier if is_whole and earlier.get("status") != "complete" else None
    return None


def is_same_work(earlier: Receipt, receipt: Receipt) -> bool:
    return all(earlier[key] == receipt[key] for key in _SAME_WORK)


def keep_whole_lines(folder: Path) -> int:
    """Leave only the whole lines of the results, and count them."""
    partial, published = folder / files.PARTIAL_RESULTS, folder / files.RESULTS
    with writing(folder):
        if published.is_file():
            published.replace(partial)
        if not (kept := _trim_to_whole_lines(partial) if partial.is_file() else 0):
            partial.unlink(missing_ok=True)
        (folder / files.METRICS).unlink(missing_ok=True)
        if (folder / files.RECEIPT).is_file():
            (folder / files.RECEIPT).replace(folder / files.PARTIAL_RECEIPT)
    return kept


def _trim_to_whole_lines(path: Path) -> int:
    lines = size = 0
    with path.open("r+b") as file:
        files.claim_results(file, path.parent)
        for line in file:
            try:
                json.loads(line)
            except ValueError:
                break
            if line.endswith(b"\n"):
                lines, size = lines + 1, size + len(line)
        file.truncate(size)
    return lines
