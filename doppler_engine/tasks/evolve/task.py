"""task=evolve"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.save import config_yaml
from doppler_engine.config.sections import OutputConfig
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.engine.results import Row
from doppler_engine.errors import InputError, RunError, refuse
from doppler_engine.loading.model_cache import Residence
from doppler_engine.tasks.evolve.results import Individual
from doppler_engine.tasks.evolve.search import Evolution
from doppler_engine.tasks.metrics import quality_metrics
from doppler_engine.tasks.network.config import EvolveConfig, ExpertsConfig, GraphConfig, NetworkConfig
from doppler_engine.tasks.network.dispatcher import Dispatcher
from doppler_engine.tasks.network.task import WithExperts
from doppler_engine.tasks.network.walk import Lines, Walk, Wiring

log = logging.getLogger(__name__)

BEST = "best.yaml"
# A child shares most of its nodes with its parents, and their outputs with them.
_REMEMBERED_REPLIES = 8192


class _Verdict(NamedTuple):
    score: float | None
    error: str | None
    quality_metrics: dict[str, Any]


class Evolve(WithExperts):
    outputs = (BEST,)

    def __init__(self, config: InferenceConfig, settings: EvolveConfig, residence: Residence) -> None:
        super().__init__(config, settings, residence)
        self._settings, space, voices = settings, settings.space, self.roster.voices.keys()
        if (
            settings.mode == "score"
            and settings.fitness.metric.startswith("accuracy")
            and self.questions.lacking_choices
        ):
            raise refuse("task.fitness.metric", f"{settings.fitness.metric} needs `choices` in every record")
        has_parents = space.max_nodes > 1 and space.topologies != ("mesh",)
        self.generating = voices if settings.mode == "generate" or has_parents else ()
        self.scoring = voices if settings.mode == "score" else ()
        self._records = list(self.questions)
        for question in self._records:
            self.check(question, voices)
        self.sample_count = settings.search.population * (settings.search.generations + 1)
        self._verdicts: dict[GraphConfig, _Verdict] = {}

    def recall(self, kept: Iterable[Row]) -> None:
        """With these scores, the search retraces its steps without running a model."""
        for line in _individuals(kept):
            self._verdicts[from_tree(GraphConfig, line.network)] = _Verdict(line.score, line.error, line.figures)

    def run(self, wanted: range, folder: Path | None) -> Iterator[Individual]:
        return islice(self._history(), wanted.start, wanted.stop)

    def _history(self) -> Iterator[Individual]:
        settings, dispatcher = self._settings, Dispatcher(self.roster, self.rig, _REMEMBERED_REPLIES)
        voices, generates_last = list(self.roster.voices), settings.mode == "generate"
        evolution = Evolution(settings.space, settings.search, voices, generates_last, self.config.seed)
        for generation, ranked in enumerate(evolution.generations(lambda new: self._evaluate(dispatcher, new))):
            if (best := self._verdicts[ranked[0].network]).score is not None:
                log.info("generation %d of %d: best score %.4f", generation, settings.search.generations, best.score)
            elif generation == settings.search.generations:
                raise RunError(f"no network could be scored; for one of them, {best.error}")
            for rank, member in enumerate(ranked):
                yield Individual(
                    generation, rank, member.born, *self._verdicts[member.network], to_tree(member.network)
                )

    def _evaluate(self, dispatcher: Dispatcher, networks: list[GraphConfig]) -> list[float | None]:
        samples = [(question, sample) for question in self._records for sample in range(self._settings.samples)]
        wirings = [Wiring(network, self.roster) for network in networks if network not in self._verdicts]
        walked = dispatcher.run(Walk(wiring, *sample) for wiring in wirings for sample in samples)
        for wiring in wirings:
            self._verdicts[wiring.network] = self._verdict(wiring.network, list(islice(walked, len(samples))))
        return [self._verdicts[network].score for network in networks]

    def _verdict(self, network: GraphConfig, walked: list[Lines | InputError]) -> _Verdict:
        fitness, results = self._settings.fitness, list[Row]()
        for lines in walked:
            if isinstance(lines, InputError):
                return _Verdict(None, str(lines), {})
            results += lines
        if (figure := (found := quality_metrics(results)).get(fitness.metric)) is None:
            return _Verdict(None, f"it generated no token, so it has no {fitness.metric}", found)
        score = (figure if fitness.goal == "max" else -figure) - fitness.node_cost * len(network.nodes)
        return _Verdict(score, None, found)

    def documents(self, results: Iterable[Row]) -> dict[str, str]:
        shared = {field.name: getattr(self.roster.task, field.name) for field in fields(ExpertsConfig)}
        shared["name"] = "network"
        network = from_tree(GraphConfig, _best(results).network)
        task = NetworkConfig(**shared, network=network, shard=None)
        log.info("the best network goes to %s in the run folder, for `doppler run`", BEST)
        return {BEST: config_yaml(replace(self.roster.config, task=task, output=OutputConfig("auto")))}

    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        best = _best(results)
        return {"best_score": best.score, **best.figures, "evaluations": len(self._verdicts), **self.rig.figures()}


def _individuals(lines: Iterable[Row]) -> Iterator[Individual]:
    return (line for line in lines if isinstance(line, Individual))


def _best(results: Iterable[Row]) -> Individual:
    """The last generation has the elites of all before it."""
    return max((line for line in _individuals(results) if line.sample == 0), key=lambda line: int(line.id))
