"""`doppler rescore`: grade a finished run again into a new folder, without its model."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.probe_tensors import PROBE_TENSORS
from doppler_engine.config.load import config_sha256, config_yaml, relocated, stored_config
from doppler_engine.config.root import Config
from doppler_engine.config.sections import OutputConfig
from doppler_engine.config.tree import get_at, set_at, to_tree
from doppler_engine.errors import ConfigError, Fault, InputError
from doppler_engine.experiments import store
from doppler_engine.experiments.diff import config_changes
from doppler_engine.experiments.receipt import now
from doppler_engine.experiments.sweep.record import is_sweep
from doppler_engine.storage import write_json, write_text, writing
from doppler_engine.tasks.registry import TASKS, load_config
from doppler_engine.tasks.task import task_class


def rescore(folder: Path, overrides: list[str]) -> store.StoredRun:
    """The new folder is the one that a run of the new config would have left, with the first run's speeds."""
    if is_sweep(folder):
        raise InputError(f"{folder} holds a sweep; name one of its jobs, such as {folder / '0'}")
    run = store.StoredRun(folder)
    if edited := run.edited_files():
        raise InputError(f"{folder / edited[0]} was edited after the run")
    if not (task := task_class(run.config)).grading_keys:
        raise InputError(f"{folder} holds a run of task={run.config.task.name}; only task=evaluate can be graded again")
    config, run.config = _config(run, ["output.dir=auto", *overrides]), _config(run, [])
    _refuse_other_changes(run.config, config, task.grading_keys)
    path = store.output_path(config, "runs")
    config = replace(config, output=OutputConfig(str(path)))
    with store.locked_empty(path):
        try:
            _write(run, config, path)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)  # it was empty, and half of it is of no use
            raise
    return store.StoredRun(path)


def _config(run: store.StoredRun, overrides: list[str]) -> Config[Any]:
    return relocated(load_config(run.path / store.CONFIG, overrides), run.locate)


def _refuse_other_changes(old: Config[Any], new: Config[Any], allowed: tuple[str, ...]) -> None:
    tree = to_tree(old)
    for key in (tuple(key.split(".")) for key in allowed if new.spec is old.spec):
        set_at(tree, key, get_at(to_tree(new), key))
    if changes := config_changes(stored_config(TASKS, tree), new):
        faults = (Fault(change.partition(":")[0], "cannot change without a new run") for change in changes)
        raise ConfigError(faults, f"These can: {', '.join(allowed)}.")


def _write(run: store.StoredRun, config: Config[Any], path: Path) -> None:
    task, started = task_class(config), now()
    with closing(store.ResultsWriter(path, continues=False)) as results:
        for row in task.regraded(run, config):
            results.append(row)
        results.publish()
    with writing(path):
        if (run.path / store.PROBE_RECORDS).is_file():
            shutil.copy(run.path / store.PROBE_RECORDS, path)
        if (run.path / PROBE_TENSORS).is_dir():
            shutil.copytree(run.path / PROBE_TENSORS, path / PROBE_TENSORS)
    write_text(path / store.CONFIG, config_yaml(config))
    stale = task.quality(run.results())
    quality = task.quality(store.read_results(path / store.RESULTS, task.row_class(config.task)))
    kept = {name: value for name, value in run.metrics.items() if name not in stale}
    write_json(path / store.METRICS, quality | kept)
    origin = {"key": "rescored", "value": run.receipt["results_sha256"], "reason": f"the results in {run.path}"}
    digest = config_sha256(config)
    receipt = run.receipt | {
        "started": started,
        "config_sha256": digest,
        "requested_sha256": digest,
        "files": run.located_files(),
        "packages": run.receipt["packages"] | task.packages(config.task),
        "decisions": [*run.receipt["decisions"], origin],
    }
    write_json(path / store.RECEIPT, store.completed(receipt, path))
