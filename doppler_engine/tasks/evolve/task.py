"""Scoring each generation's networks, and saving the best."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from doppler_engine.config.load import config_yaml
from doppler_engine.config.root import Config, shared_fields
from doppler_engine.config.sections import OutputConfig
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.engine.results import Row
from doppler_engine.errors import InputError, RunError, refuse
from doppler_engine.tasks.evolve.config import EvolveConfig
from doppler_engine.tasks.evolve.report import Individual, section
from doppler_engine.tasks.evolve.search import generations
from doppler_engine.tasks.metrics import HEADLINES, quality_metrics
from doppler_engine.tasks.network.config import GraphConfig, NetworkConfig
from doppler_engine.tasks.network.dispatcher import Dispatcher
from doppler_engine.tasks.network.task import ExpertsTask
from doppler_engine.tasks.network.walk import Lines, Walk, Wiring
from doppler_engine.tasks.task import RunContext

log = logging.getLogger(__name__)

BEST = "best.yaml"
# A child shares most of its nodes with its parents, and their outputs with them.
_REMEMBERED_REPLIES = 8192


class _Fitness(NamedTuple):
    score: float | None
    error: str | None
    quality_metrics: dict[str, Any]


class EvolveTask(ExpertsTask[EvolveConfig]):
    row = Individual
    headlines = ("best_score", *HEADLINES)
    outputs = (BEST,)
    section = staticmethod(section)

    def __init__(self, config: Config[EvolveConfig], context: RunContext) -> None:
        super().__init__(config, context)
        settings, space, responders = config.task, config.task.space, self.experts.responders.keys()
        if (
            settings.mode == "score"
            and settings.fitness.metric.startswith("accuracy")
            and self.questions.lacking_choices
        ):
            raise refuse("task.fitness.metric", f"{settings.fitness.metric} needs `choices` in every record")
        has_parents = space.max_nodes > 1 and space.topologies != ("mesh",)
        self.generating = responders if settings.mode == "generate" or has_parents else ()
        self.scoring = responders if settings.mode == "score" else ()
        self._records = list(self.questions)
        for question in self._records:
            self.check(question, responders)
        self.sample_count = settings.search.population * (settings.search.generations + 1)
        self._fitness_of: dict[GraphConfig, _Fitness] = {}

    def recall(self, kept: Iterable[Individual]) -> None:
        """Keeps the saved scores, so that a resumed search repeats its generations without running a model."""
        for line in kept:
            self._fitness_of[from_tree(GraphConfig, line.network)] = _Fitness(line.score, line.error, line.figures)

    def run(self, wanted: range, folder: Path | None) -> Iterator[Individual]:
        return islice(self._history(), wanted.start, wanted.stop)

    def _history(self) -> Iterator[Individual]:
        settings, dispatcher = self.config.task, Dispatcher(self.experts, self.runtime, _REMEMBERED_REPLIES)
        responders, generates_last = list(self.experts.responders), settings.mode == "generate"
        evaluate = partial(self._evaluate, dispatcher)
        history = generations(settings.space, settings.search, responders, generates_last, self.config.seed, evaluate)
        for generation, ranked in enumerate(history):
            if (best := self._fitness_of[ranked[0].network]).score is not None:
                log.info("generation %d of %d: best score %.4f", generation, settings.search.generations, best.score)
            elif generation == settings.search.generations:
                raise RunError(f"no network could be scored; for one of them, {best.error}")
            for rank, member in enumerate(ranked):
                yield Individual(
                    generation, rank, member.born, *self._fitness_of[member.network], to_tree(member.network)
                )

    def _evaluate(self, dispatcher: Dispatcher, networks: list[GraphConfig]) -> list[float | None]:
        samples = [(question, sample) for question in self._records for sample in range(self.config.task.samples)]
        wirings = [Wiring(network, self.experts) for network in networks if network not in self._fitness_of]
        walked = dispatcher.run(Walk(wiring, *sample) for wiring in wirings for sample in samples)
        for wiring in wirings:
            self._fitness_of[wiring.network] = self._fitness(wiring.network, list(islice(walked, len(samples))))
        return [self._fitness_of[network].score for network in networks]

    def _fitness(self, network: GraphConfig, walked: list[Lines | InputError]) -> _Fitness:
        fitness, results = self.config.task.fitness, list[Row]()
        for lines in walked:
            if isinstance(lines, InputError):
                return _Fitness(None, str(lines), {})
            results += lines
        # The best of many is partly the luckiest, so an interval around its figure would mislead.
        found = {
            name: value for name, value in quality_metrics(results).items() if not name.endswith(("_low", "_high"))
        }
        if (figure := found.get(fitness.metric)) is None:
            return _Fitness(None, f"it generated no token, so it has no {fitness.metric}", found)
        score = (figure if fitness.goal == "max" else -figure) - fitness.node_cost * len(network.nodes)
        return _Fitness(score, None, found)

    def documents(self, rows: Iterable[Individual]) -> dict[str, str]:
        own = {"name": "network", "network": from_tree(GraphConfig, _best(rows).network), "shard": None}
        task = shared_fields(NetworkConfig, SimpleNamespace(**vars(self.config.task) | own))
        log.info("the best network goes to %s in the run folder, for `doppler run`", BEST)
        return {BEST: config_yaml(replace(self.experts.config, task=task, output=OutputConfig("auto")))}

    def metrics(self, rows: Iterable[Individual]) -> dict[str, Any]:
        best = _best(rows)
        return {
            "best_score": best.score,
            **best.figures,
            "evaluations": len(self._fitness_of),
            **self.runtime.metrics(),
        }


def _best(rows: Iterable[Individual]) -> Individual:
    """The winner of the last generation, which holds the elites of all before it."""
    return max((row for row in rows if row.sample == 0), key=lambda row: int(row.id))
