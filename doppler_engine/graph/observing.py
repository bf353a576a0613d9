"""Adding ops that look at values, which leaves the computation as it is."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import Observe
from doppler_engine.graph.parts import Value


def with_observers(graph: Graph, observers: Iterable[Observe]) -> Graph:
    """Each runs straight after the op that makes its value."""
    of_value: dict[Value, list[Observe]] = defaultdict(list)
    for observer in observers:
        of_value[observer.x].append(observer)
    return replace(graph, ops=tuple(each for op in graph.ops for each in (op, *of_value[op.out])))
