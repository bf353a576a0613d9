"""The config's probes, matched to a model's stages, and what they catch of one sample."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.arithmetic import soft_cap
from doppler_engine.config.sections import ProbeConfig, StageName
from doppler_engine.errors import ConfigError, Fault
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph, Stage
from doppler_engine.graph.parts import Value

_SCORES = "attn_scores"


@dataclass(frozen=True, eq=False)
class Tap:
    """A probe in one layer. No kernel ever holds a row of scores, so the host finds those from `records`."""

    probe: ProbeConfig
    stage: Stage
    records: tuple[ops.Record, ...]
    attention: ops.Attention | None


class Reading(NamedTuple):
    tap: Tap
    positions: Ints
    dims: Sequence[int]
    values: Floats  # [position, dim]


def find_taps(probes: Sequence[ProbeConfig], graph: Graph, positions: int) -> list[Tap]:
    attentions = {op.out: op for op in graph.each(ops.Attention)}
    stages = graph.stages | {
        Stage(_SCORES, stage.layer): part for stage, part in graph.stages.items() if part.value in attentions
    }
    taps: list[Tap] = []
    faults = []
    for index, probe in enumerate(probes):
        key = f"diagnostics.probes.{index}"
        layers = [stage.layer for stage in stages if stage.name == probe.stage]
        if not layers:
            present = [name for name in get_args(StageName) if any(stage.name == name for stage in stages)]
            faults.append(Fault(f"{key}.stage", f"this model has no {probe.stage}; it has {', '.join(present)}"))
        elif lacking := [layer for layer in probe.layers or () if layer not in layers]:
            where = "outside the layers, so use null" if layers == [None] else f"in the layers {layers}"
            faults.append(Fault(f"{key}.layers", f"layer {lacking[0]} has no {probe.stage}, which is {where}"))
        else:
            found = [Stage(probe.stage, layer) for layer in probe.layers or layers]
            attention = attentions.get(stages[found[0]].value) if probe.stage == _SCORES else None
            width = min(stages[stage].width * stages[stage].value.depth for stage in found)
            if attention:
                width = width // attention.cache.head_dim * positions
            if max(probe.dims or [0]) >= width:
                faults.append(Fault(f"{key}.dims", f"{probe.stage} has only {width} dims, which count from 0"))
            elif attention:
                taps += [_scores_tap(probe, stage, graph, attentions[stages[stage].value]) for stage in found]
            else:
                taps += [Tap(probe, stage, (record_of(graph, stage, probe.dims),), None) for stage in found]
    if faults:
        raise ConfigError(faults)
    return taps


def _scores_tap(probe: ProbeConfig, stage: Stage, graph: Graph, attention: ops.Attention) -> Tap:
    records = tuple(record_of(graph, Stage(name, stage.layer), None) for name in ("q_rope", "k_rope"))
    return Tap(probe, stage, records, attention)


def record_of(graph: Graph, stage: Stage, dims: Sequence[int] | None) -> ops.Record:
    part = graph.stages[stage]
    row, column = np.divmod(dims or np.arange(part.width * part.value.depth), part.width)
    elements = tuple((row * part.value.width + part.start + column).tolist())
    return ops.Record(Value(f"{stage} probe", len(elements), part.value.axis, 1), part.value, elements)


class Catch:
    """What the taps have seen of one sequence so far."""

    def __init__(self, taps: Sequence[Tap], prompt_length: int) -> None:
        self._taps = taps
        self._prompt_length = prompt_length
        self._seen: dict[ops.Record, list[tuple[Ints, Floats]]] = defaultdict(list)

    def _is_wanted(self, tap: Tap, positions: Ints) -> NDArray[np.bool_]:
        if tap.probe.positions is None:
            return np.ones(len(positions), bool)
        return np.isin(
            positions, [place + self._prompt_length if place < 0 else place for place in tap.probe.positions]
        )

    def add(self, graph: Graph, readback: Floats, positions: Ints, outputs: Ints) -> None:
        """Keeps the probed values in this sequence's rows of a step, of which `outputs` have logits."""
        for tap in self._taps:
            for record in tap.records:
                rows = outputs if record.out.axis == "outputs" else np.arange(len(positions))
                if not tap.attention:
                    rows = rows[self._is_wanted(tap, positions[rows])]
                if len(rows):
                    self._seen[record].append((positions[rows], readback[rows, graph.readback[record.out]]))

    def readings(self) -> Iterator[Reading]:
        """One for each tap, even if it caught nothing, so that every sample's file has the same tensors."""
        for tap in self._taps:
            if not self._seen[first := tap.records[0]]:
                self._seen[first].append((np.empty(0, np.int64), np.empty((0, first.out.width), np.float32)))
            positions = np.concatenate([places for places, _ in self._seen[first]])
            values, *others = (np.concatenate([rows for _, rows in self._seen[record]]) for record in tap.records)
            dims: Sequence[int] = tap.probe.dims or range(values.shape[1])
            if tap.attention:
                positions = positions[self._is_wanted(tap, positions)]
                scores = _scores(tap.attention, values, others[0], positions)
                dims = tap.probe.dims or range(scores.shape[1])
                # A key past the sequence's end is not visible either.
                values = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf)[:, np.minimum(dims, scores.shape[1])]
            yield Reading(tap, positions, dims, values)


def _scores(attention: ops.Attention, queries: Floats, keys: Floats, positions: Ints) -> Floats:
    """Before the softmax, as [position, key position * heads + head]. A key that is not visible scores -inf."""
    cache = attention.cache
    grouped = queries.reshape(len(queries), cache.heads, -1, cache.head_dim)[positions]
    products = np.zeros((len(positions), len(keys), *grouped.shape[1:3]), np.float32)
    for dim, column in enumerate(keys.reshape(len(keys), cache.heads, -1).transpose(2, 0, 1)):
        products += grouped[:, None, :, :, dim] * column[:, :, None]  # in one order on every machine
    scores = products * np.float32(attention.scale)
    if attention.cap:
        scores = soft_cap(scores, attention.cap)
    ages = positions[:, None] - np.arange(len(keys))
    scores[(ages < 0) | (ages >= (cache.window or len(keys)))] = -np.inf
    return np.asarray(scores.reshape(len(positions), len(keys) * queries.shape[1] // cache.head_dim))
