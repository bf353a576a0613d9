"""Times each candidate in turn, on the same weights, and then the best of them together."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from doppler_engine.backends.capacity import TOKEN_CLASSES, TokenClass
from doppler_engine.config.load import revalidate
from doppler_engine.config.tree import Tree, from_tree, to_tree
from doppler_engine.config.yaml_io import dump_yaml
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.results import Row, Trial
from doppler_engine.errors import ConfigError
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup
from doppler_engine.storage import write_text, writing
from doppler_engine.tasks.inference import InferenceTask
from doppler_engine.tasks.task import Loaded
from doppler_engine.tasks.tune.choosing import TOKEN_CLASS_OF, Timed, best_kernels, candidates
from doppler_engine.tasks.tune.config import TuneConfig
from doppler_engine.tasks.tune.timing import Times, measure

TUNED = "kernels/tuned.yaml"


class Tune(InferenceTask):
    outputs = (TUNED,)

    def __init__(self, setup: Setup, settings: TuneConfig) -> None:
        super().__init__(setup)
        self._settings = settings
        self._kernels: Tree = to_tree(setup.config.kernels)
        self._candidates = [{}, *candidates(settings, self._kernels)]
        for changes in self._candidates:
            revalidate(self._setup_with(changes).config)
        self.sample_count = len(self._candidates)
        self._figures: dict[str, Any] = {}

    def load(self, residence: Residence) -> Loaded:
        self._residence = residence
        return replace(super().load(residence), observer=None)  # the trace is used up here

    def run(self, wanted: range, folder: Path | None) -> Iterator[Trial]:
        # A choice needs all the times, whichever lines are wanted.
        trials = []
        for number, changes in enumerate(self._candidates):
            try:
                times, refusal = (
                    self._times(changes, {TOKEN_CLASS_OF[field] for field in changes} or TOKEN_CLASSES),
                    None,
                )
            except ConfigError as error:
                times, refusal = {}, error.faults[0].problem
            trials.append(Timed(changes, times))
            if number in wanted:
                yield Trial(number, 0, changes, refusal)
        best = best_kernels(self._kernels, trials[0].times, trials[1:], self._settings.min_gain)
        before, after = (self._untraced_times(changes) for changes in ({}, best))
        for name, token_class in (("prefill", "prompt"), ("decode", "generated")):
            steps = [each for each in before if each.token_class == token_class]
            self._figures[f"{name}_speedup"] = geometric_mean(before[step] / after[step] for step in steps)
        self._figures["trials"] = [{str(what): time for what, time in trial.times.items()} for trial in trials]
        if folder:
            with writing(folder / TUNED):
                (folder / TUNED).parent.mkdir(exist_ok=True)
            write_text(folder / TUNED, dump_yaml(best))

    def _setup_with(self, changes: Tree) -> Setup:
        config = self.setup.config
        return replace(
            self.setup, config=replace(config, kernels=from_tree(type(config.kernels), self._kernels | changes))
        )

    def _times(self, changes: Tree, token_classes: Iterable[TokenClass]) -> Times:
        return measure(LoadedModel(self._setup_with(changes), self._residence), self._settings, token_classes)

    def _untraced_times(self, changes: Tree) -> Times:
        setup = self._setup_with(changes)
        config = replace(setup.config, diagnostics=replace(setup.config.diagnostics, trace=None))
        return measure(LoadedModel(replace(setup, config=config), self._residence), self._settings, TOKEN_CLASSES)

    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        return self._figures | {"load_seconds": self.model.load_seconds}
