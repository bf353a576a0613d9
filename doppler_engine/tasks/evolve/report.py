"""The rows of task=evolve, and its section of the report: the history, and the best networks."""

from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from doppler_engine.config.tree import from_tree
from doppler_engine.engine.results import Row
from doppler_engine.tasks.network.config import GraphConfig
from doppler_engine.tasks.network.report import diagram
from doppler_engine.tasks.network.topology import levels
from doppler_engine.tasks.task import FinishedRun, Section

MOST_NETWORKS = 20


@dataclass(frozen=True)
class Individual(Row):
    """One member of a generation. Its `id` is the generation, and `sample` its rank there."""

    born: int
    score: float | None
    error: str | None
    figures: dict[str, Any]
    network: dict[str, Any]

    INEXACT = ("figures",)


def section(run: FinishedRun) -> Section:
    lines = list(run.results())
    generations = [list(members) for _, members in groupby(lines, key=lambda line: line.id)]
    scored = {
        number: scores
        for number, members in enumerate(generations)
        if (scores := [(line.score, len(line.network["nodes"])) for line in members if line.score is not None])
    }

    def best_and_mean(column: int) -> dict[str, list[tuple[int, float]]]:
        best = [(number, float(members[0][column])) for number, members in scored.items()]
        mean = [(number, fmean(member[column] for member in members)) for number, members in scored.items()]
        return {"best": best, "mean": mean}

    different: dict[GraphConfig, Individual] = {}
    for line in lines:
        different.setdefault(from_tree(GraphConfig, line.network), line)
    born = [sum(line.born == number for line in different.values()) for number in range(len(generations))]
    ranked = sorted(
        (pair for pair in different.items() if pair[1].score is not None), key=lambda pair: -(pair[1].score or 0)
    )
    best = ranked[0][0]
    evaluations = {"so far": list(enumerate(accumulate(born)))}
    content = {
        "curves": {"score": best_and_mean(0), "nodes": best_and_mean(1), "evaluations": evaluations},
        "diagram": diagram(best, [name for name, level in levels(best).items() if best.depth and level >= best.depth]),
        "ranked": [line for _, line in ranked[:MOST_NETWORKS]],
        "errors": [line.error for line in different.values() if line.error],
    }
    return Section("Evolution", Path(__file__).with_suffix(".html"), content)
