"""The rows of task=network, and its section of the report: the wiring, what each node did, and the first traces."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple, TypedDict

from doppler_engine.engine.ensembles.sample import Agreed
from doppler_engine.engine.results import FinishReason, Result, Score
from doppler_engine.tasks.network.config import GraphConfig, NodeConfig
from doppler_engine.tasks.network.topology import levels, links, voting_nodes
from doppler_engine.tasks.task import FinishedRun, Section

MOST_TRACES = 20
_WIDTH, _HEIGHT = 150, 46
_COLUMN, _ROW = 220, 72
_MARGIN = 4


class NodeOutput(TypedDict):
    stream: int
    prompt: str
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: FinishReason
    agreements: list[Agreed] | None


class NodeScore(TypedDict):
    logprobs: list[float]
    agreements: list[Agreed] | None


class NodeTrace(TypedDict):
    node: str
    expert: str
    status: Literal["ran", "router", "branching", "depth", "unreached"]
    parents: list[str]
    similarity: float | None
    vote: float | None
    output: NodeOutput | None
    score: NodeScore | None


@dataclass(frozen=True)
class NetworkResult(Result):
    """The sample of the `node` that was chosen."""

    node: str
    nodes: list[NodeTrace]


@dataclass(frozen=True)
class NetworkScore(Score):
    """A continuation as the chosen `node` scored it."""

    node: str
    nodes: list[NodeTrace]


class Box(NamedTuple):
    node: NodeConfig
    x: float
    y: float
    votes: bool
    is_idle: bool


class Arrow(NamedTuple):
    path: str
    tip: str


@dataclass(frozen=True)
class Diagram:
    network: GraphConfig
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    box_size = _WIDTH, _HEIGHT


def diagram(network: GraphConfig, idle: Collection[str]) -> Diagram:
    """An edge that skips a level passes under all boxes, where none can hide it."""
    level_of, voters = levels(network), voting_nodes(network)
    columns = [
        [node for node in network.nodes if level_of[node.id] == level] for level in range(1 + max(level_of.values()))
    ]
    rows = max(map(len, columns))
    boxes = {
        node.id: Box(
            node,
            _MARGIN + level * _COLUMN,
            _MARGIN + (row + (rows - len(column)) / 2) * _ROW,
            node.id in voters,
            node.id in idle,
        )
        for level, column in enumerate(columns)
        for row, node in enumerate(column)
    }
    arrows, bottom, bend = [], _MARGIN + (rows - 1) * _ROW + _HEIGHT, (_COLUMN - _WIDTH) / 2
    for edge in links(network):
        parent, child = boxes[edge.parent], boxes[edge.child]
        stops = [(parent.x + _WIDTH, parent.y + _HEIGHT / 2), (child.x - 8, child.y + _HEIGHT / 2)]
        if level_of[edge.child] > level_of[edge.parent] + 1:
            bottom += 10
            stops[1:1] = [(parent.x + _COLUMN, bottom), (child.x - 2 * bend, bottom)]
        path = f"M{stops[0][0]} {stops[0][1]}" + "".join(
            f"C{x0 + bend} {y0} {x1 - bend} {y1} {x1} {y1}" for (x0, y0), (x1, y1) in pairwise(stops)
        )
        arrows.append(Arrow(path + "h6m-6 -4l6 4l-6 4", f"{edge.parent} to {edge.child}, weight {edge.weight:g}"))
    return Diagram(
        network, list(boxes.values()), arrows, 2 * _MARGIN + (len(columns) - 1) * _COLUMN + _WIDTH, bottom + _MARGIN
    )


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


def section(run: FinishedRun) -> Section:
    tallies = {node.id: NodeStats() for node in run.config.task.network.nodes}
    traced: list[NetworkResult | NetworkScore] = []
    for line in run.results():
        traced += [line] * (len(traced) < MOST_TRACES)
        for trace in line.nodes:
            tallies[trace["node"]].add(trace, trace["node"] == line.node)
    idle = [name for name, tally in tallies.items() if not tally.statuses["ran"]]
    content = {"diagram": diagram(run.config.task.network, idle), "tallies": tallies, "traced": traced}
    return Section("Network", Path(__file__).with_suffix(".html"), content)
