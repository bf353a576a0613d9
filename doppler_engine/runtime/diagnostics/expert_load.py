"""How often each layer chose each of its experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import TopKRouter


class ExpertLoad:
    def __init__(self, graph: Graph) -> None:
        routes = graph.each(TopKRouter)
        self._layers = [stage.layer for stage in graph.stages if stage.name == "expert_ids"]
        self._experts = [route.logits.width for route in routes]
        places = [graph.ledger[route.out] for route in routes]
        self._columns = [column for place in places for column in range(place.start, place.stop)]
        # All layers are counted at once, each in bins of its own.
        self._first_bins = np.repeat(
            np.cumsum([0, *self._experts])[:-1], [place.stop - place.start for place in places]
        )
        self._counts = np.zeros(sum(self._experts), np.int64)

    def add(self, ledger: Floats) -> None:
        if self._columns:
            bins = ledger[:, self._columns].astype(np.int64) + self._first_bins
            self._counts += np.bincount(bins.ravel(), minlength=len(self._counts))

    def reset(self) -> None:
        self._counts[:] = 0

    def figures(self) -> dict[str, Any]:
        counts = np.split(self._counts, np.cumsum(self._experts))
        return load_figures([(layer, each.tolist()) for layer, each in zip(self._layers, counts, strict=False)])


def load_figures(counts: Sequence[tuple[int | None, Sequence[int]]]) -> dict[str, Any]:
    """For metrics.json, from each layer's number and counts."""
    layers = [{"layer": layer, "counts": each, "load_balance_loss": _loss(each)} for layer, each in counts]
    if not layers:
        return {}
    return {"load_balance_loss": sum(_loss(each) for _, each in counts) / len(layers), "experts": layers}


def _loss(counts: Sequence[int]) -> float:
    """0 when every expert is chosen equally often."""
    choices, experts = sum(counts), len(counts)
    return experts * sum((count / choices - 1 / experts) ** 2 for count in counts) if choices else 0.0
