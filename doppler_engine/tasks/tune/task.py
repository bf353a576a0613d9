"""Times each candidate in turn, on the same weights, and then the best of them together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any, get_args

from doppler_engine.config.load import revalidated
from doppler_engine.config.root import Config, decided
from doppler_engine.config.tree import Tree, to_tree
from doppler_engine.config.yaml_io import dump_yaml
from doppler_engine.engine.core import load_core
from doppler_engine.engine.results import Row
from doppler_engine.engine.sequence import StepKind
from doppler_engine.engine.sizing import Workload
from doppler_engine.errors import ConfigError, refuse
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.storage import write_text, writing
from doppler_engine.tasks.task import FinishedRun, InferenceTask, Loaded, RunContext
from doppler_engine.tasks.tune.candidates import KIND_OF, Timed, Times, best_kernels, candidates, measure
from doppler_engine.tasks.tune.config import TuneConfig

TUNED = "kernels/tuned.yaml"
_SPEEDUPS = ("prefill_speedup", "decode_speedup")


@dataclass(frozen=True)
class Trial(Row):
    """One candidate of task=tune."""

    changes: dict[str, Any]
    refusal: str | None

    INEXACT = ("refusal",)


class TuneTask(InferenceTask[TuneConfig]):
    row = Trial
    headlines = _SPEEDUPS
    reuses_cache = False
    outputs = (TUNED,)

    def __init__(self, config: Config[TuneConfig], context: RunContext) -> None:
        super().__init__(config, context)
        self._kernels: Tree = to_tree(self.config.kernels)
        self._candidates = [{}, *candidates(config.task, self._kernels)]
        for changes in self._candidates if self._kernels["name"] != "numpy" else ():
            self._model_with(changes, traced=True)
        self.sample_count = len(self._candidates)
        self._metrics: dict[str, Any] = {}
        task = config.task
        self.workload = Workload(together=max(task.sequences), least_chunk=max(task.prompt_tokens))
        self.workload.groups[task.context, decided(self.model.sampling.max_tokens), max(task.sequences)] += 1
        self.workload.groups[max(task.prompt_tokens), 1, 1] += 1

    def load(self) -> Loaded:
        return super().load()._replace(observer=None)  # the trace is used up here

    def run(self, wanted: range, folder: Path | None) -> Iterator[Trial]:
        # A choice needs all the times, whichever lines are wanted.
        trials = []
        for number, changes in enumerate(self._candidates):
            kinds = {KIND_OF[field] for field in changes} or get_args(StepKind)
            try:
                times, refusal = self._times(changes, kinds, traced=True), None
            except ConfigError as error:
                times, refusal = {}, error.faults[0].problem
            trials.append(Timed(changes, times))
            if number in wanted:
                yield Trial(number, 0, changes, refusal)
        best = best_kernels(self._kernels, trials[0].times, trials[1:], self.config.task.min_gain)
        before, after = (self._times(changes, get_args(StepKind), traced=False) for changes in ({}, best))
        for name, kind in (("prefill", "prompt"), ("decode", "generated")):
            steps = [each for each in before if each.kind == kind]
            self._metrics[f"{name}_speedup"] = geometric_mean(before[step] / after[step] for step in steps)
        self._metrics["trials"] = [{str(what): time for what, time in trial.times.items()} for trial in trials]
        if folder:
            with writing(folder / TUNED):
                (folder / TUNED).parent.mkdir(exist_ok=True)
            write_text(folder / TUNED, dump_yaml(best))

    def _model_with(self, changes: Tree, traced: bool) -> ResolvedModel:
        if changes.keys() - self._kernels.keys():
            raise refuse("kernels", "kernels=numpy has no settings to tune")
        config = revalidated(self.model.config, {"kernels": self._kernels | changes})
        diagnostics = config.diagnostics if traced else replace(config.diagnostics, trace=None)
        return replace(self.model, config=replace(config, diagnostics=diagnostics))

    def _times(self, changes: Tree, kinds: Iterable[StepKind], traced: bool) -> Times:
        model, models = self._model_with(changes, traced), self.context.models
        core = load_core(model, models, self.options(), Decisions(), self.workload, reuses=False)
        return measure(core, self.config.task, kinds)

    def metrics(self, rows: Iterable[Trial]) -> dict[str, Any]:
        return self._metrics | {"load_seconds": self.core.load_seconds}

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        return [*(f"{name} {run.metrics[name]:.3f}" for name in _SPEEDUPS), f"kernels {run.path / TUNED}"], []
