"""The section of task=network: the wiring, what each node did, and the first traces."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from doppler_engine.experiments.report.diagram import diagram
from doppler_engine.experiments.store import StoredRun
from doppler_engine.tasks.network.results import NetworkResult, NetworkScore, NodeTrace

MOST_TRACES = 20


@dataclass
class NodeStats:
    """One node over all lines."""

    statuses: Counter[str] = field(default_factory=Counter)
    chosen: int = 0
    observed: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, trace: NodeTrace, is_chosen: bool) -> None:
        self.statuses[trace["status"]] += 1
        self.chosen += is_chosen
        if trace["similarity"] is not None:
            self.observed["similarity"].append(trace["similarity"])
        if output := trace["output"]:
            self.observed["tokens"].append(len(output["token_ids"]))
        if (part := trace["score"] or output) and part["agreements"]:
            self.observed["agreement"].append(fmean(each["agreement"] for each in part["agreements"]))

    def mean(self, name: str) -> float | None:
        return round(fmean(values), 3) if (values := self.observed[name]) else None


def network(run: StoredRun) -> dict[str, Any]:
    assert run.config.task.name == "network"
    tallies = {node.id: NodeStats() for node in run.config.task.network.nodes}
    traced: list[NetworkResult | NetworkScore] = []
    for line in run.results():
        assert isinstance(line, NetworkResult | NetworkScore)
        traced += [line] * (len(traced) < MOST_TRACES)
        for trace in line.nodes:
            tallies[trace["node"]].add(trace, trace["node"] == line.node)
    idle = [name for name, tally in tallies.items() if not tally.statuses["ran"]]
    return {"diagram": diagram(run.config.task.network, idle), "tallies": tallies, "traced": traced}
