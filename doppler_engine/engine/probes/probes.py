"""Probes, matched to a model's stages, and what they catch of one sample."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.probe_tensors import ProbeFile, group_of, tensor_name
from doppler_engine.backends.arithmetic import soft_cap
from doppler_engine.config.load import revalidated
from doppler_engine.config.sections import LensConfig, MeanByConfig, ProbeConfig
from doppler_engine.engine.probes.lens import RESIDUAL_STAGES, Lens, LensReading, chosen_token
from doppler_engine.engine.request import Request
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph, Stage
from doppler_engine.graph.parts import Value
from doppler_engine.graph.selection import chosen_dims, chosen_stages, elements_of, stage_width
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.text.tokenizer import Tokenizer

_SCORES = "attn_scores"


@dataclass(frozen=True, eq=False)
class Tap:
    """A probe in one layer. No kernel ever holds a row of scores, so the host finds those from `records`."""

    probe: ProbeConfig
    stage: Stage
    dims: tuple[int, ...] | None
    records: tuple[ops.Record, ...]
    attention: ops.Attention | None = None
    lens_token: int | None = None


class Reading(NamedTuple):
    tap: Tap
    positions: Ints
    dims: Sequence[int]
    values: Floats  # [position, dim]
    lens: LensReading | None = None


def find_taps(probes: Sequence[ProbeConfig], graph: Graph, model: ResolvedModel, key: str) -> list[Tap]:
    taps, faults = list[Tap](), list[Fault]()
    for index, probe in enumerate(probes):
        try:
            taps += _taps_of(probe, graph, model, f"{key}.{index}")
        except ConfigError as error:
            faults += error.faults
    if faults:
        raise ConfigError(faults)
    return taps


def call_probes(given: Any, graph: Graph, model: ResolvedModel) -> tuple[ProbeConfig, ...]:
    """Those of a call from Python, checked. Their values are returned and not saved, so only a lens needs `save`."""
    if isinstance(given, list | tuple):
        given = [{"save": "tensors", **each} if isinstance(each, Mapping) else each for each in given]
    try:
        probes = revalidated(model.config, {"diagnostics.probes": given}).probes
    except ConfigError as error:
        raise ConfigError(Fault(key.removeprefix("diagnostics."), problem) for key, problem in error.faults) from error
    for index, probe in enumerate(probes):
        if probe.save == "records" or isinstance(probe.save, MeanByConfig):
            raise refuse(
                f"probes.{index}.save", "is for the files of a run; leave it out, and a call returns the arrays"
            )
    find_taps(probes, graph, model, "probes")
    return probes


def _taps_of(probe: ProbeConfig, graph: Graph, model: ResolvedModel, key: str) -> Iterator[Tap]:
    attentions = {op.out: op for op in graph.each(ops.Attention)}
    scores = {
        Stage(_SCORES, stage.layer): attentions[part.value]
        for stage, part in graph.stages.items()
        if part.value in attentions
    }
    token = None
    if isinstance(probe.save, LensConfig):
        if probe.stage not in RESIDUAL_STAGES:
            raise refuse(f"{key}.stage", f"a lens reads the residual stream: {', '.join(RESIDUAL_STAGES)}")
        if probe.dims:
            raise refuse(f"{key}.dims", "must be null for a lens, which reads the whole row")
        token = chosen_token(model, probe.save, f"{key}.save")
    for stage in chosen_stages([*graph.stages, *scores], probe.stage, probe.layers, key):
        if attention := scores.get(stage):
            width = attention.out.width // attention.cache.head_dim * model.config.kv_cache.max_seq_len
            dims = chosen_dims(graph, stage, width, probe.dims, key)
            if isinstance(probe.save, MeanByConfig) and not dims:
                raise refuse(f"{key}.dims", f"must be listed for a mean of {_SCORES}, whose width is the sample's own")
            yield Tap(probe, stage, dims, _queries_and_keys(stage, attention), attention)
        else:
            dims = chosen_dims(graph, stage, stage_width(graph, stage), probe.dims, key)
            yield Tap(probe, stage, dims, (record_of(graph, stage, dims),), lens_token=token)


def _queries_and_keys(stage: Stage, attention: ops.Attention) -> tuple[ops.Record, ...]:
    rotated, wide = attention.rotated, attention.out.width
    parts = {"queries": range(wide), "keys": range(wide, rotated.width)}
    return tuple(
        ops.Record(Value(f"{stage} {name}", len(own), "tokens", 1), rotated, tuple(own)) for name, own in parts.items()
    )


def record_of(graph: Graph, stage: Stage, dims: Sequence[int] | None) -> ops.Record:
    value, elements = graph.stages[stage].value, tuple(elements_of(graph, stage, dims))
    return ops.Record(Value(f"{stage} probe", len(elements), value.axis, 1), value, elements)


class Catch:
    """What the taps have seen of one sequence so far."""

    def __init__(self, taps: Sequence[Tap], request: Request) -> None:
        self._taps = [tap for tap in taps if not request.probes or tap.probe in request.probes]
        self._extent = request.extent
        self._seen: dict[ops.Record, list[tuple[Ints, Floats]]] = defaultdict(list)

    def _is_wanted(self, tap: Tap, positions: Ints) -> NDArray[np.bool_]:
        if isinstance(wanted := tap.probe.positions, tuple):
            return np.isin(positions, list(map(self._extent.absolute, wanted)))
        return np.array([self._extent.includes(wanted, each) for each in positions.tolist()], bool)

    def add(self, graph: Graph, readback: Floats, positions: Ints, outputs: Ints) -> None:
        """Keeps the probed values in this sequence's rows of a step, of which `outputs` have logits."""
        for tap in self._taps:
            for record in tap.records:
                rows = outputs if record.out.axis == "outputs" else np.arange(len(positions))
                if not tap.attention:
                    rows = rows[self._is_wanted(tap, positions[rows])]
                if len(rows):
                    self._seen[record].append((positions[rows], readback[rows, graph.readback[record.out]]))

    def readings(self, lens: Lens, tokens: list[int]) -> Iterator[Reading]:
        """One for each tap, even if it caught nothing, so that every sample's file has the same tensors."""
        for tap in self._taps:
            if not self._seen[first := tap.records[0]]:
                self._seen[first].append((np.empty(0, np.int64), np.empty((0, first.out.width), np.float32)))
            positions = np.concatenate([places for places, _ in self._seen[first]])
            values, *others = (np.concatenate([rows for _, rows in self._seen[record]]) for record in tap.records)
            dims: Sequence[int] = tap.dims or range(values.shape[1])
            if tap.attention:
                positions = positions[self._is_wanted(tap, positions)]
                scores = _scores(tap.attention, values, others[0], positions)
                dims = tap.dims or range(scores.shape[1])
                # A key past the sequence's end is not visible either.
                values = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf)[:, np.minimum(dims, scores.shape[1])]
            seen = None
            if isinstance(settings := tap.probe.save, LensConfig):
                following = np.take(tokens, positions + 1, mode="clip").tolist()  # a failed sample lacks its last
                chosen = following if tap.lens_token is None else [tap.lens_token] * len(positions)
                seen = lens.read(values, chosen, settings.top_tokens)
            yield Reading(tap, positions, dims, values, seen)


class Caught(NamedTuple):
    """All of one sample's readings."""

    names: dict[str, Any]
    request: Request
    tokens: list[int]
    readings: list[Reading]
    tokenizer: Tokenizer

    def file(self) -> ProbeFile:
        """All but what is saved as records."""
        tensors: dict[str, NDArray[Any]] = {}
        described, shown = {}, set()
        for tap, positions, _, values, lens in (each for each in self.readings if each.tap.probe.save != "records"):
            name = tensor_name(tap.probe.id, tap.stage.layer)
            own: dict[str, Any] = {
                "probe": tap.probe.id,
                "stage": tap.stage.name,
                "layer": tap.stage.layer,
                "dims": tap.dims,
            }
            described[name], tensors[f"{name}.positions"] = own, positions
            if lens:
                inputs = np.array(self.tokens, np.int64)[positions]
                tensors |= {f"{name}.{part}": each for part, each in (lens._asdict() | {"input_ids": inputs}).items()}
                shown |= {*inputs.tolist(), *lens.token_ids.tolist(), *lens.top_token_ids.ravel().tolist()}
                own["lens"] = True
            elif isinstance(tap.probe.save, MeanByConfig):
                own["group"] = group_of(tap.probe.save.mean_by, self.request.prompt.metadata)
                tensors[name] = _mean_row(values)
            else:
                tensors[name] = np.ascontiguousarray(values)
        about = self.names | self.request.extent._asdict() | {"tensors": described}
        texts = {str(token): self.tokenizer.decode([token]) for token in sorted(shown)}
        return ProbeFile(tensors, about | ({"token_texts": texts} if texts else {}))


def _mean_row(rows: Floats) -> Floats:
    """Unlike `sum`, `cumsum` adds in one order on every machine. No rows give none."""
    return np.asarray(np.cumsum(rows, axis=0, dtype=np.float64)[-1:] / max(1, len(rows)), np.float32)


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
