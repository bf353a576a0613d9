"""One metric's value for each question and configuration, read from finished runs."""

import json
import math
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.experiments.significance import Clusters, PerQuestion
from doppler_engine.experiments.store import RESULTS, StoredRun
from doppler_engine.tasks.outcomes import Outcome
from doppler_engine.tasks.task import task_class

QuestionId = str | int


class CompareOptions(NamedTuple):
    metric: str | None = None  # None is the task's main one
    cluster: str | None = None  # a field of the records; None takes the task's own clusters
    common: bool = False  # leave out the questions that some configuration lacks


class NothingToCompareError(InputError):
    """The runs have no figure for each question, or none that they share."""


@dataclass(frozen=True)
class QuestionTable:
    """It holds each id, and two floats for each question and configuration. Rows are not kept."""

    metric: str
    is_share: bool
    lower_is_better: bool
    ids: list[QuestionId]
    clusters: Clusters
    columns: list[PerQuestion]
    notes: list[str]


def outcomes_of(run: StoredRun) -> Iterator[Outcome]:
    if not (outcomes := run.config.spec.outcomes):
        raise NothingToCompareError(
            f"task={run.config.task.name} has no outcome for each question, so {run.path} cannot be compared"
        )
    return iter(outcomes(run.config.task, run.results()))


def read_table(configurations: Sequence[Sequence[StoredRun]], options: CompareOptions) -> QuestionTable:
    """The runs of one configuration are pooled."""
    runs = [run for pooled in configurations for run in pooled]
    reader = _TableReader(metric := _metric(runs, options.metric), options.cluster)
    sums = [reader.read(pooled) for pooled in configurations]
    ids = list(reader.places)
    counts = [np.pad(each.counts, (0, len(ids) - len(each.counts))) > 0 for each in sums]
    shared = np.flatnonzero(np.logical_and.reduce(counts))
    notes = [f"{run.path / RESULTS} was edited after its run" for run in runs if run.has_edited_results()]
    if lacking := len(ids) - len(shared):
        pooled, has = next(pair for pair in zip(configurations, counts, strict=True) if not pair[1].all())
        example = f"{pooled[0].path} lacks the id {ids[has.argmin()]!r}"
        if not len(shared):
            raise InputError(f"the runs have no question in common: {example}")
        if not options.common:
            raise InputError(
                f"the runs have different questions: {example}; --common compares the {len(shared):,} that all have"
            )
        notes.append(f"{lacking:,} of {len(ids):,} questions are left out, since not every configuration has them")
    if other := reader.other_targets:
        notes.append(f"the id {other[0]!r} has different targets; check that each id is the same question throughout")
    clusters = np.unique(np.array(reader.clusters)[shared], return_inverse=True)[1] if reader.cluster_numbers else None
    columns = [sums.pop(0).column(shared) for _ in configurations]
    lower_is_better = metric in runs[0].config.spec.lower_is_better
    return QuestionTable(metric, reader.is_share, lower_is_better, [ids[n] for n in shared], clusters, columns, notes)


def _metric(runs: Sequence[StoredRun], wanted: str | None) -> str:
    offered = [next((list(each.values) for each in outcomes_of(run) if each.values), []) for run in runs]
    if [] in offered:
        raise NothingToCompareError(
            f"{runs[offered.index([])].path} has no graded answers, so there is nothing to compare; "
            "give its records expected answers, or use `doppler diff`"
        )
    if not (shared := [name for name in offered[0] if all(name in names for names in offered)]):
        mains = dict.fromkeys(names[0] for names in offered)
        raise NothingToCompareError(f"the runs have no metric in common: they measure {' and '.join(mains)}")
    if wanted is not None and wanted not in shared:
        hint = did_you_mean(str(wanted), shared)
        raise InputError(f"{wanted} is not measured for each question; these runs have {', '.join(shared)}{hint}")
    return wanted or shared[0]


class _Sums:
    """Over the attempts at each question, by the question's place."""

    def __init__(self) -> None:
        self.totals, self.weights, self.counts = array("d"), array("d"), array("I")

    def add(self, place: int, value: float, weight: float) -> None:
        for column in (self.totals, self.weights, self.counts) if place >= len(self.counts) else ():
            column.extend([0] * (place + 1 - len(column)))
        self.totals[place] += value * weight
        self.weights[place] += weight
        self.counts[place] += 1

    def column(self, places: Any) -> PerQuestion:
        totals, weights, counts = (np.array(each)[places] for each in (self.totals, self.weights, self.counts))
        return PerQuestion(totals / weights, (sizes := weights / counts) / sizes.mean())


class _TableReader:
    def __init__(self, metric: str, cluster_field: str | None) -> None:
        self._metric, self._cluster_field = metric, cluster_field
        self.is_share = True
        self.places: dict[QuestionId, int] = {}
        self.cluster_numbers: dict[Hashable, int] = {}
        self.clusters, self._targets = array("q"), array("q")
        self.other_targets: list[QuestionId] = []

    def read(self, runs: Sequence[StoredRun]) -> _Sums:
        sums = _Sums()
        for run in runs:
            for outcome in outcomes_of(run):
                if (value := outcome.values.get(self._metric)) is None:
                    continue
                if not math.isfinite(value):
                    raise InputError(f"{run.path}: the {self._metric} of the id {outcome.id!r} is {value}")
                self.is_share &= isinstance(value, bool | np.bool_) or self._metric in outcome.shares
                sums.add(self._place(outcome, run), float(value), outcome.weights.get(self._metric, 1))
        return sums

    def _place(self, outcome: Outcome, run: StoredRun) -> int:
        place = self.places.setdefault(outcome.id, len(self.places))
        cluster = self._field(outcome, run) if self._cluster_field else outcome.cluster
        # A question without a cluster is one of its own.
        number = ~place if cluster is None else self.cluster_numbers.setdefault(cluster, len(self.cluster_numbers))
        if place == len(self.clusters):
            self.clusters.append(number)
            self._targets.append(hash(outcome.target))
        if self.clusters[place] < 0:
            self.clusters[place] = number
        elif 0 <= number != self.clusters[place]:
            raise InputError(f"{run.path} has the id {outcome.id!r} in another cluster than an earlier run has")
        if self._targets[place] != hash(outcome.target) and not self.other_targets:
            self.other_targets.append(outcome.id)
        return place

    def _field(self, outcome: Outcome, run: StoredRun) -> str:
        node, path = outcome.metadata, str(self._cluster_field).removeprefix("metadata.")
        for name in [path] if isinstance(node, Mapping) and path in node else path.split("."):
            fields = node if isinstance(node, Mapping) else {}
            if name not in fields:
                known = f"its fields are {', '.join(islice(fields, 20))}" if fields else "it has no metadata"
                if "task.cluster" in task_class(run.config).grading_keys:
                    known += f"; `doppler rescore` with task.cluster={path} takes it from the data"
                raise InputError(f"{run.path}: the id {outcome.id!r} has no {name} to cluster by; {known}")
            node = fields[name]
        return json.dumps(node, sort_keys=True)
