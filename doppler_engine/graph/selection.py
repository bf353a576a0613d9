"""What the `stage`, `layers`, `dims` and `positions` of a probe or an intervention pick out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

from doppler_engine.config.sections import DimsChoice, HeadsConfig, PositionsChoice, StageName
from doppler_engine.errors import refuse
from doppler_engine.graph.graph import Graph, Stage


def chosen_stages(stages: Collection[Stage], name: str, layers: Sequence[int] | None, key: str) -> list[Stage]:
    if not (present := [stage.layer for stage in stages if stage.name == name]):
        names = [each for each in get_args(StageName) if any(stage.name == each for stage in stages)]
        raise refuse(f"{key}.stage", f"this model has no {name}; it has {', '.join(names)}")
    if lacking := [layer for layer in layers or () if layer not in present]:
        where = "outside the layers, so use null" if present == [None] else f"in the layers {present}"
        raise refuse(f"{key}.layers", f"layer {lacking[0]} has no {name}, which is {where}")
    return [Stage(name, layer) for layer in layers or present]


def stage_width(graph: Graph, stage: Stage) -> int:
    return graph.stages[stage].width * graph.stages[stage].value.depth


def chosen_dims(graph: Graph, stage: Stage, width: int, dims: DimsChoice, key: str) -> tuple[int, ...] | None:
    """None for all."""
    if not isinstance(dims, HeadsConfig):
        if max(dims or [0]) >= width:
            raise refuse(f"{key}.dims", f"{stage.name} has only {width} dims, which count from 0")
        return dims
    if not (size := graph.head_widths.get(stage)):
        named = ", ".join(dict.fromkeys(each.name for each in graph.head_widths if each in graph.stages))
        raise refuse(f"{key}.dims", f"{stage.name} is not divided into heads; these are: {named}")
    if max(dims.heads) >= width // size:
        problem = f"{stage.name} has only {width // size} heads in layer {stage.layer}, which count from 0"
        raise refuse(f"{key}.dims.heads", problem)
    return tuple(head * size + element for head in dims.heads for element in range(size))


def elements_of(graph: Graph, stage: Stage, dims: Sequence[int] | None) -> list[int]:
    """Where a stage's dims lie in the value that holds it, with a token's rows end to end."""
    part = graph.stages[stage]
    places = (divmod(dim, part.width) for dim in dims or range(stage_width(graph, stage)))
    return [row * part.value.width + part.start + column for row, column in places]


class Extent(NamedTuple):
    """What a sequence's positions are counted from."""

    prompt_length: int  # the tokens that it is given to compute; negative positions count back from here
    generated_from: int  # the first position of a generated or a scored token

    def absolute(self, position: int) -> int:
        return position + self.prompt_length if position < 0 else position

    def includes(self, positions: PositionsChoice, position: int) -> bool:
        if isinstance(positions, tuple):
            return position in positions or (
                position < self.prompt_length and position - self.prompt_length in positions
            )
        return positions is None or (position < self.generated_from) == (positions == "prompt")
