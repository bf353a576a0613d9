"""`doppler rescore`: grade a finished run or sweep again into a new folder, without its model."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.probe_tensors import PROBE_TENSORS
from doppler_engine.config.compose import BASE, SearchPath
from doppler_engine.config.interpolate import escaped
from doppler_engine.config.load import config_sha256, config_yaml, relocated, stored_config
from doppler_engine.config.overrides import apply_values, keys_set, parse_overrides
from doppler_engine.config.root import Config
from doppler_engine.config.sections import OutputConfig
from doppler_engine.config.tree import get_at, set_at, to_tree
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.experiments import store
from doppler_engine.experiments.diff import config_changes
from doppler_engine.experiments.receipt import now
from doppler_engine.experiments.sweep.record import SummaryRow, SweepRecord, summary_row, write_summary
from doppler_engine.storage import write_json, write_text, writing
from doppler_engine.tasks.registry import TASKS, load_config
from doppler_engine.tasks.task import task_class


def rescore(folder: Path, overrides: list[str]) -> store.StoredRun:
    """The new folder is the one that a run of the new config would have left, with the first run's speeds."""
    run = _gradable_run(folder)
    config = _config(run, ["output.dir=auto", *overrides])
    _refuse_other_changes(run.config, config)
    with _new_folder(path := store.output_path(config, "runs")):
        _write(run, config, path, config_sha256(config))
    return store.StoredRun(path)


def rescore_sweep(folder: Path, overrides: list[str]) -> tuple[SweepRecord, list[SummaryRow]]:
    """The new sweep and its summary. A job that is not complete is left for a resume."""
    old = SweepRecord.open(folder)
    if old.settings.sweeper.name != "grid":
        raise InputError(
            f"{folder} holds a search, whose jobs follow from its grades; name one, such as {folder / '0'}"
        )
    values = parse_overrides(overrides, SearchPath(TASKS, BASE)).values
    given = {leaf for key, value in values for leaf in keys_set(key, [value])}
    if swept := [key for key in old.space.keys if key in given]:
        raise refuse(swept[0], "is swept, so it cannot have one value in all jobs")
    configs = [relocated(load_config(escaped(job.stored), overrides), old.locate) for job in old.jobs]
    for job, config in zip(old.jobs, configs, strict=True):
        _refuse_other_changes(relocated(job.config, old.locate), config)
    path, space = store.output_path(configs[0], "sweeps"), deepcopy(old.space)
    for draft in space.drafts.values():
        apply_values(draft.tree, draft.origins, [*deepcopy(values), ("output.dir", escaped(str(path)))])
    frozen = (replace(config, output=OutputConfig("auto")) for config in configs)
    jobs = [replace(job, stored=to_tree(each), config=each) for job, each in zip(old.jobs, frozen, strict=True)]
    new = replace(old, path=path, space=space, jobs=jobs)
    with _new_folder(path):
        for before, job in zip(old.jobs, jobs, strict=True):
            if summary_row(old, before)["status"] == "complete":
                run = _gradable_run(old.folder(before))
                with store.locked_empty(new.folder(job)):
                    _write(run, _config(run, overrides), new.folder(job), config_sha256(job.config))
        new.save()
        write_summary(new, rows := [summary_row(new, job) for job in jobs])
    return new, rows


def _gradable_run(folder: Path) -> store.StoredRun:
    run = store.StoredRun(folder)
    if edited := run.edited_files():
        raise InputError(f"{folder / edited[0]} was edited after the run")
    run.config = _config(run, [])
    return run


@contextmanager
def _new_folder(path: Path) -> Iterator[None]:
    with store.locked_empty(path):
        try:
            yield
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)  # it was empty, and half of it is of no use
            raise


def _config(run: store.StoredRun, overrides: list[str]) -> Config[Any]:
    return relocated(load_config(run.path / store.CONFIG, overrides), run.locate)


def _refuse_other_changes(old: Config[Any], new: Config[Any]) -> None:
    if not (allowed := task_class(old).grading_keys):
        raise InputError(f"this is a run of task={old.task.name}; only task=evaluate can be graded again")
    tree = to_tree(old)
    for key in (tuple(key.split(".")) for key in allowed if new.spec is old.spec):
        set_at(tree, key, get_at(to_tree(new), key))
    if changes := config_changes(stored_config(TASKS, tree), new):
        faults = (Fault(change.partition(":")[0], "cannot change without a new run") for change in changes)
        raise ConfigError(faults, f"These can: {', '.join(allowed)}.")


def _write(run: store.StoredRun, config: Config[Any], path: Path, requested_sha256: str) -> None:
    config = replace(config, output=OutputConfig(str(path)))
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
    receipt = run.receipt | {
        "started": started,
        "config_sha256": config_sha256(config),
        "requested_sha256": requested_sha256,
        "files": run.located_files(),
        "packages": run.receipt["packages"] | task.packages(config.task),
        "decisions": [*run.receipt["decisions"], origin],
    }
    write_json(path / store.RECEIPT, store.completed(receipt, path))
