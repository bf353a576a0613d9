"""The section of task=evolve: the history, and the best networks."""

from itertools import accumulate, groupby
from statistics import fmean
from typing import Any

from doppler_engine.config.tree import from_tree
from doppler_engine.experiments.report.diagram import diagram
from doppler_engine.experiments.report.plots import Plot, curve_plot
from doppler_engine.experiments.store import StoredRun
from doppler_engine.tasks.evolve.results import Individual
from doppler_engine.tasks.network.config import GraphConfig
from doppler_engine.tasks.network.topology import levels

MOST_NETWORKS = 20


def evolution(run: StoredRun) -> dict[str, Any]:
    lines = [line for line in run.results() if isinstance(line, Individual)]
    generations = [list(members) for _, members in groupby(lines, key=lambda line: line.id)]
    scored = {
        number: scores
        for number, members in enumerate(generations)
        if (scores := [(line.score, len(line.network["nodes"])) for line in members if line.score is not None])
    }

    def best_and_mean(name: str, column: int) -> Plot:
        best = [(number, float(members[0][column])) for number, members in scored.items()]
        mean = [(number, fmean(member[column] for member in members)) for number, members in scored.items()]
        return curve_plot(name, "generation", {"best": best, "mean": mean})

    different: dict[GraphConfig, Individual] = {}
    for line in lines:
        different.setdefault(from_tree(GraphConfig, line.network), line)
    born = [sum(line.born == number for line in different.values()) for number in range(len(generations))]
    ranked = sorted(
        (pair for pair in different.items() if pair[1].score is not None), key=lambda pair: -(pair[1].score or 0)
    )
    best = ranked[0][0]
    return {
        "plots": [
            best_and_mean("score", 0),
            best_and_mean("nodes", 1),
            curve_plot("evaluations", "generation", {"so far": list(enumerate(accumulate(born)))}),
        ],
        "diagram": diagram(best, [name for name, level in levels(best).items() if best.depth and level >= best.depth]),
        "ranked": [line for _, line in ranked[:MOST_NETWORKS]],
        "errors": [line.error for line in different.values() if line.error],
    }
