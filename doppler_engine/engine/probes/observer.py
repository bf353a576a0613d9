"""Adds the config's diagnostics to a graph, and reads what each step brings back."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.interface import Observations, Timing
from doppler_engine.config.sections import ProbeConfig
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.outputs import RequestOutput
from doppler_engine.engine.probes.probes import Catch, Caught, find_taps, record_of
from doppler_engine.engine.sequence import ScheduledStep, Sequence, StepKind
from doppler_engine.graph.graph import Graph, Stage
from doppler_engine.graph.ops import CheckFinite, TopKRouter
from doppler_engine.graph.parts import Value
from doppler_engine.graph.passes import with_observers
from doppler_engine.loading.model import ResolvedModel

_GUARDED = ("embed_out", "post_attn", "layer_out", "logits_final")
_HIDDEN = ProbeConfig("hidden", "final_norm", None, None, None, "tensors")


def _finiteness_checks(graph: Graph) -> dict[Stage, CheckFinite]:
    return {
        stage: CheckFinite(Value(f"{stage} guard", 1, part.value.axis, 1), part.value)
        for stage, part in graph.stages.items()
        if stage.name in _GUARDED
    }


class ExpertLoad:
    def __init__(self, graph: Graph) -> None:
        routes = graph.each(TopKRouter)
        self._layers = [stage.layer for stage in graph.stages if stage.name == "expert_ids"]
        self._experts = [route.logits.width for route in routes]
        places = [graph.readback[route.out] for route in routes]
        self._columns = [column for place in places for column in range(place.start, place.stop)]
        # All layers are counted at once, each in bins of its own.
        self._first_bins = np.repeat(
            np.cumsum([0, *self._experts])[:-1], [place.stop - place.start for place in places]
        )
        self._counts = np.zeros(sum(self._experts), np.int64)

    def add(self, readback: Floats) -> None:
        if self._columns:
            bins = readback[:, self._columns].astype(np.int64) + self._first_bins
            self._counts += np.bincount(bins.ravel(), minlength=len(self._counts))

    def reset(self) -> None:
        self._counts[:] = 0

    def metrics(self) -> dict[str, Any]:
        counts = np.split(self._counts, np.cumsum(self._experts))
        return expert_metrics([(layer, each.tolist()) for layer, each in zip(self._layers, counts, strict=False)])


def expert_metrics(counts: list[tuple[Any, list[int]]]) -> dict[str, Any]:
    """For metrics.json, from each layer's number and counts."""
    layers = [{"layer": layer, "counts": each, "load_balance_loss": _loss(each)} for layer, each in counts]
    if not layers:
        return {}
    return {"load_balance_loss": sum(_loss(each) for _, each in counts) / len(layers), "experts": layers}


def _loss(counts: list[int]) -> float:
    """The load-balancing loss, which is 0 when every expert is chosen equally often."""
    choices, experts = sum(counts), len(counts)
    return experts * sum((count / choices - 1 / experts) ** 2 for count in counts) if choices else 0.0


class TracedStep(NamedTuple):
    number: int
    kind: StepKind
    tokens: int
    timings: list[Timing]


class Observer:
    def __init__(self, model: ResolvedModel, graph: Graph, options: CoreOptions) -> None:
        settings, self.call_probes = model.config.diagnostics, options.probes
        probes = settings.probes + (_HIDDEN,) * options.keeps_hidden + options.probes
        self._taps = find_taps(probes, graph, model, "diagnostics.probes")
        self._checks = _finiteness_checks(graph) if settings.finiteness_guard else {}
        logits = [record_of(graph, Stage("logits_final", None), None)] if options.keeps_logits else []
        self.graph = with_observers(
            graph, [*logits, *self._checks.values(), *(record for tap in self._taps for record in tap.records)]
        )
        self.logits = self.graph.readback[logits[0].out] if logits else None  # their columns of the readback
        self.expert_load = ExpertLoad(self.graph)
        self.trace: deque[TracedStep] = deque(maxlen=settings.trace.max_steps if settings.trace else 0)
        self.on_readings: Callable[[Caught], None] = lambda caught: None
        self._steps = 0

    def reset(self) -> None:
        self.expert_load.reset()
        self.trace.clear()
        self._steps = 0

    def see(
        self,
        scheduled: ScheduledStep,
        observations: Observations,
        members: Mapping[Sequence, RequestOutput[Any]],
        tokens: Ints | None,
    ) -> dict[Sequence, str]:
        """Looks only at those members and, if given, only at those tokens. Returns what the guard found."""
        step, readback = scheduled.step, observations.readback
        if observations.timings:
            self.trace.append(TracedStep(self._steps, scheduled.kind, len(step.positions), observations.timings))
        self._steps += 1
        if not readback.size:
            return {}
        if tokens is None:
            ended = [member.slot for member in scheduled.members if member not in members]
            tokens = np.flatnonzero(~np.isin(step.sequences, ended)) if ended else np.arange(len(readback))
        self.expert_load.add(readback[tokens] if len(tokens) < len(readback) else readback)
        findings = {}
        for member, output in members.items() if self._taps or self._checks else ():
            rows = tokens[step.sequences[tokens] == member.slot]
            with_logits = np.flatnonzero(np.isin(rows, step.outputs))
            own = readback[rows], step.positions[rows], with_logits
            if self._taps and member.is_probed:
                output.catch = output.catch or Catch(self._taps, output.request)
                output.catch.add(self.graph, *own)
            if finding := self._first_not_finite(*own, len(member.prompt)):
                findings[member] = finding
        return findings

    def _first_not_finite(self, readback: Floats, positions: Ints, outputs: Ints, prompt_length: int) -> str | None:
        """The first place with a NaN or an infinity in one sequence's rows of a step."""
        for stage, check in self._checks.items():
            rows = outputs if check.out.axis == "outputs" else np.arange(len(positions))
            if len(found := rows[readback[rows, self.graph.readback[check.out].start] != 0]):
                position = int(positions[found[0]])
                where = stage.name if stage.layer is None else f"layer {stage.layer} ({stage.name})"
                decoded = position - prompt_length + 1
                step = f"decode step {decoded}" if decoded > 0 else "step 0, the prefill"
                return f"the first NaN or infinity is in {where} at {step}, position {position}"
        return None
