"""A network as boxes and arrows, with a column for each level."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from doppler_engine.tasks.network.config import GraphConfig, NodeConfig
from doppler_engine.tasks.network.topology import levels, links, voting_nodes

_WIDTH, _HEIGHT = 150, 46
_COLUMN, _ROW = 220, 72
_MARGIN = 4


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
