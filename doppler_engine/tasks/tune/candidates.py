"""The candidates, their times in the trace, and from those the best `kernels` section, as a plain tree."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from statistics import median
from typing import Any, Literal, NamedTuple

from doppler_engine.backends.interface import Timing
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.config.tree import Tree, to_tree
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.probes.observer import TracedStep
from doppler_engine.engine.request import Request
from doppler_engine.engine.sequence import StepKind
from doppler_engine.tasks.bench.task import random_requests
from doppler_engine.tasks.tune.config import TuneConfig

Part = MatrixFacts | Literal["attention", "step"]
# Tiles are tuned on prompts, and the row kernel on generated tokens, wherever `kernels.product` gives them the matrix.
_PRODUCT_KERNELS = {"prompt": "tiled_matmul", "generated": "row_matmul"}


class Measured(NamedTuple):
    kind: StepKind
    part: Part
    tokens: int

    def __str__(self) -> str:
        part = self.part
        name = f"{part.outputs} x {part.inputs}, {part.bits} bits" if isinstance(part, MatrixFacts) else part
        return f"{name}, {self.tokens} {self.kind} tokens"


Times = dict[Measured, float]  # in microseconds


def measure(core: EngineCore, task: TuneConfig, kinds: Iterable[StepKind]) -> Times:
    """The median time of each part of a step. Without a trace, only whole steps are timed, on the host's clock."""
    warm_at, rounds = time.perf_counter() + task.warmup_seconds, count(1)
    while time.perf_counter() < warm_at:
        _run(core, random_requests(core.model, next(rounds), 1, max(task.prompt_tokens)), "prompt")
    # One prompt for all that decode, so that a prefix cache spares the prefills.
    shared, samples = random_requests(core.model, 0, 1, task.context), defaultdict(list)
    for kind in kinds:
        for size, _ in product(task.prompt_tokens if kind == "prompt" else task.sequences, range(task.repeats)):
            requests = random_requests(core.model, next(rounds), 1, size) if kind == "prompt" else shared * size
            seconds, steps = _run(core, requests, kind)
            if not core.capacity.traced:
                samples[Measured(kind, "step", size)].append(seconds * 1e6)
            for step in steps:
                sums = Counter[Part]()
                for timing in step.timings:
                    sums.update(dict.fromkeys(_parts(timing, kind), timing.end - timing.start))
                for part, nanoseconds in sums.items():
                    samples[Measured(kind, part, step.tokens)].append(nanoseconds / 1000)
    return {measured: median(times) for measured, times in samples.items()}


def _parts(timing: Timing, kind: StepKind) -> Iterator[Part]:
    yield "step"
    if timing.matrix and timing.variant.startswith(_PRODUCT_KERNELS[kind]):
        yield timing.matrix
    elif "attention" in timing.variant:
        yield "attention"


def _run(core: EngineCore, requests: list[Request], kind: StepKind) -> tuple[float, list[TracedStep]]:
    if kind == "prompt":
        requests = [replace(request, sampling=replace(core.model.sampling, max_tokens=1)) for request in requests]
    list(core.results(requests))
    steps = [step for step in core.observer.trace if step.kind == kind]
    seconds = core.stats.seconds[kind]
    core.start_over()
    return seconds, steps


KIND_OF: dict[str, StepKind] = {
    **dict.fromkeys(("row_lanes", "row_product", "decode_attention", "row_tile"), "generated"),
    **dict.fromkeys(("tiled_product", "prefill_attention", "tile_tokens"), "prompt"),
}
_PRODUCTS = ("row_product", "tiled_product")


class Timed(NamedTuple):
    changes: Tree
    times: Times


def candidates(task: TuneConfig, kernels: Tree) -> list[Tree]:
    """The candidates, each as the fields of `kernels` that it replaces. A matmul's form applies to every matrix."""
    lists = to_tree(task.wgsl if kernels["name"] == "wgsl" else task.numpy)
    found = [
        {"row_lanes": [{"when": [], "lanes": lanes}], "row_product": [{"when": [], **form}]}
        for lanes in lists.pop("row_lanes", ())
        for form in lists["row_product"]
    ]
    lists.pop("row_product", None)
    for field, values in lists.items():
        found += [{field: [{"when": [], **value}] if field in _PRODUCTS else value} for value in values]
    return found


def best_kernels(kernels: Tree, own: Times, trials: Sequence[Timed], min_gain: float) -> Tree:
    """The quickest `kernels` section. Each timed matrix gets matmul rules, ahead of the config's own."""
    best = dict(kernels)
    for field in dict.fromkeys(field for trial in trials for field in trial.changes if field != "row_lanes"):
        rivals = [trial for trial in trials if field in trial.changes]
        timed = [measured for measured in own if measured.kind == KIND_OF[field]]
        if field not in _PRODUCTS:
            part: Part = "attention" if "attention" in field else "step"
            sizes = [measured for measured in timed if measured.part == part]
            if winner := _winner([dict.fromkeys(sizes, rival) for rival in rivals], own, min_gain):
                best[field] = winner[sizes[0]].changes[field]
            continue
        for matrix in dict.fromkeys(each.part for each in timed if isinstance(each.part, MatrixFacts)):
            sizes = sorted((each for each in timed if each.part == matrix), key=lambda each: each.tokens)
            if winner := _winner([_quickest(alike, sizes) for alike in _by_lanes(rivals)], own, min_gain):
                for name, rules in _rules(matrix, winner, field).items():
                    best[name] = rules + best[name]
    return best


def _by_lanes(rivals: Sequence[Timed]) -> Iterable[list[Timed]]:
    """A matrix gets one rule for its lanes, so its forms must have been timed with the same."""
    groups: dict[str, list[Timed]] = {}
    for rival in rivals:
        groups.setdefault(str(rival.changes.get("row_lanes")), []).append(rival)
    return groups.values()


def _quickest(rivals: Sequence[Timed], sizes: Sequence[Measured]) -> dict[Measured, Timed]:
    return {size: min(rivals, key=lambda rival: rival.times.get(size, math.inf)) for size in sizes}


def _winner(teams: Sequence[dict[Measured, Timed]], own: Times, min_gain: float) -> dict[Measured, Timed] | None:
    """The quickest team, if it gains `min_gain`. A team has a candidate for each step size; all weigh the same."""

    def share_of_own(team: dict[Measured, Timed]) -> float:
        return sum(rival.times.get(size, math.inf) / own[size] for size, rival in team.items()) / len(team)

    best = min(filter(None, teams), key=share_of_own, default=None)
    return best if best and share_of_own(best) <= 1 - min_gain else None


def _rules(matrix: MatrixFacts, team: dict[Measured, Timed], field: str) -> dict[str, list[Any]]:
    when = [f"{fact} == {getattr(matrix, fact)}" for fact in ("inputs", "outputs", "bits")]
    sizes = list(team)
    # A form serves up to the last size at which it wins, and the last form serves all the rest.
    rules = [
        team[size].changes[field][0]
        | {"when": [*when, f"tokens <= {matrix.tokens(size.tokens)}"] if after else [*when]}
        for size, after in zip(sizes, [*sizes[1:], None], strict=True)
        if not after or team[after] is not team[size]
    ]
    lanes = [rule | {"when": [*when]} for rule in team[sizes[0]].changes.get("row_lanes", ())]
    return {field: rules} | ({"row_lanes": lanes} if lanes else {})
