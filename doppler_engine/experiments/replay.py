"""`doppler replay`: hash a run's inputs again, run it again, and compare. It leaves nothing behind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.load import relocated
from doppler_engine.config.root import Config
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.engine.results import Row
from doppler_engine.errors import ConfigError, DopplerError, InputError
from doppler_engine.experiments import diff
from doppler_engine.experiments.pack import unpacked
from doppler_engine.experiments.probe_files import ProbeDigest
from doppler_engine.experiments.receipt import (
    IS_MISSING,
    changes_on_disk,
    earlier_release,
    file_changes,
    promises_same_bits,
)
from doppler_engine.experiments.run import Ready, get_ready
from doppler_engine.experiments.store import CONFIG, StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord, is_sweep, mismatch
from doppler_engine.loading.devices import is_on_this_machine
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.tasks.registry import load_config


@dataclass(frozen=True)
class Verdict:
    holds: bool
    summary: str
    details: list[str]
    job: int | None = None  # of a sweep

    def __str__(self) -> str:
        return "\n  ".join([("" if self.job is None else f"job {self.job}: ") + self.summary, *self.details])


@dataclass(frozen=True)
class ReplayOptions:
    overrides: Iterable[str]
    sample: str | None  # ID or ID:SAMPLE
    tolerance: float | None  # on another device; None takes it from conf/replay.yaml


def replay_folder(path: Path, options: ReplayOptions) -> Iterator[Verdict]:
    """The verdict on a run, or on each job of a sweep. `path` is its folder, or a pack."""
    with ExitStack() as held:
        open_run: Callable[[Path], StoredRun] = StoredRun
        if path.is_file() or (path.suffix == ".zip" and not path.exists()):
            pack = held.enter_context(unpacked(path))
            path, open_run = pack.folder, pack.open_run
        models = held.enter_context(closing(ModelCache(hash_afresh=True)))
        if is_sweep(path):
            yield from _replay_jobs(models, path, options, open_run)
        else:
            yield _replay(models, open_run(path), options)


def _replay_jobs(
    models: ModelCache, path: Path, options: ReplayOptions, open_run: Callable[[Path], StoredRun]
) -> Iterator[Verdict]:
    sweep = SweepRecord.open(path)
    if not sweep.jobs:
        raise InputError(f"the sweep in {path} has no jobs yet")
    for job in sweep.jobs:
        try:
            reason = mismatch(run := open_run(sweep.folder(job)), job.sha256)
            verdict = Verdict(False, "differs", [reason]) if reason else _replay(models, run, options)
        except DopplerError as error:
            if options.overrides and isinstance(error, ConfigError):  # the command is at fault, and not the job
                raise
            verdict = Verdict(False, "cannot be replayed", [str(error)])
        yield replace(verdict, job=job.number)


def _replay(models: ModelCache, run: StoredRun, options: ReplayOptions) -> Verdict:
    changed = [f"{run.path / name} was edited after the run" for name in run.edited_files()]
    wanted = _wanted(run, options.sample)
    try:
        ready = get_ready(models, _config(run, options.overrides))
        changed += file_changes(run.receipt["files"], ready.receipt["files"])
        config = ready.task.config
        notes = diff.config_changes(run.config, config) + diff.surroundings_changes(run.receipt, ready.receipt)
        if release := earlier_release(run.receipt):
            notes.insert(0, f"it was made with the earlier arithmetic of {release}; that release gives its bits")
        tolerance = _tolerance(run, ready, options.tolerance)
        stored = islice(run.results(), wanted.start, wanted.stop) if wanted else run.results()
        # The probes have one digest, which says nothing of one sample or of another device.
        is_alike = tolerance is None and not wanted and config.probes == run.config.probes
        probes = ProbeDigest(ready.observer) if is_alike else None
        agreement = diff.diff_results(stored, _rerun(ready, wanted), tolerance, run.newer_fields)
        if probes and probes.sha256() != run.receipt["probes_sha256"]:
            changed.append(diff.OTHER_PROBE_VALUES)
        elif not probes and run.config.probes:
            notes.append("what the probes saved was not compared")
    except DopplerError as error:
        # A changed file may be the very reason why nothing loads.
        if not (changed := changed or changes_on_disk(run.located_files(), models)):
            raise
        summary = "cannot replay" if any(change.endswith(IS_MISSING) for change in changed) else "differs"
        return Verdict(False, summary, [*changed, f"it could not run again: {error}"])

    if changed or agreement.differing:
        outputs = str(agreement) if agreement.differing else "the results themselves agree"
        return Verdict(False, "differs", [*changed, *notes, outputs])
    count = f"{agreement.samples} sample{'s' * (agreement.samples != 1)}"
    if agreement.is_exact:
        return Verdict(True, f"identical ({count})", notes)
    what = "log-probabilities" if config.kv_cache else "values"
    gap = f"{what} within {agreement.largest_gap:.1e}, of {tolerance:g} allowed"
    where = "with another release" if release else "on another device, kernels or arithmetic"
    return Verdict(True, f"agrees {where} ({count}; {gap})", notes)


def _config(run: StoredRun, overrides: Iterable[str]) -> Config[Any]:
    config = load_config(run.path / CONFIG, overrides)
    if config.backend == run.config.backend and not is_on_this_machine(config.backend):
        config = load_config(run.path / CONFIG, ["backend=auto", *overrides])  # the verdict names both devices
    return relocated(config, run.locate)


def _tolerance(run: StoredRun, ready: Ready, given: float | None) -> float | None:
    """None where the same bits are promised."""
    config = ready.task.config
    if promises_same_bits(run.receipt, ready.receipt, config.kernels == run.config.kernels):
        return None
    kind = config.kv_cache.dtype if config.kv_cache else "no_cache" if config.model else "no_model"
    return given if given is not None else float(read_yaml(CONF / "replay.yaml")["tolerance"][kind])


def _wanted(run: StoredRun, sample: str | None) -> range | None:
    if sample is None:
        return None
    lines = [
        line for line, result in enumerate(run.results()) if sample in (str(result.id), f"{result.id}:{result.sample}")
    ]
    if not lines:
        raise InputError(f"{run.path} has no sample {sample}; give a result's id, or ID:SAMPLE")
    return range(lines[0], lines[-1] + 1)


def _rerun(ready: Ready, wanted: range | None) -> Iterator[Row]:
    events = ready.task.run(wanted or range(ready.task.sample_count), None)
    return (event for event in events if not isinstance(event, str))
