"""From the entries of `interventions`, checked against a model, to the edits of each sequence."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.arithmetic import flushed, times
from doppler_engine.config.interpolate import plain_tree
from doppler_engine.config.schema import find_faults
from doppler_engine.config.sections import InterventionConfig, PositionsChoice
from doppler_engine.config.tree import from_tree
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.graph.edits import Edit, EditKind, EditSite, SequenceEdits, covering_sites
from doppler_engine.graph.graph import Graph, Stage
from doppler_engine.graph.selection import Extent, chosen_dims, chosen_stages, elements_of, stage_width
from doppler_engine.loading.intervention_sources import Rows, SampleKey, Source, array_source, is_array, open_source

log = logging.getLogger(__name__)

KEY = "interventions"
_READ_ONLY = {
    "attn_scores": "no kernel holds a row of scores",
    **dict.fromkeys(("q_rope", "k_rope"), "the keys are cached as they are made; use q_proj or k_proj"),
    **dict.fromkeys(("expert_ids", "expert_weights"), "they follow from router_logits, so use that"),
}
# Each op's kind of edit, and what its vector has outside the chosen dims.
_KINDS = {
    "zero": (EditKind.REPLACE, math.nan),
    "scale": (EditKind.MULTIPLY, 1.0),
    "add": (EditKind.ADD, 0.0),
    "project_out": (EditKind.PROJECT, 0.0),
    "replace": (EditKind.REPLACE, math.nan),
}


@dataclass(frozen=True)
class _Target:
    """An entry in one layer."""

    entry: InterventionConfig
    stage: Stage
    site: str
    site_width: int
    width: int  # of the stage
    dims: Sequence[int]
    elements: list[int]  # where those lie in the site's row

    def edit(self, values: Floats | float) -> Edit:
        kind, neutral = _KINDS[self.entry.op]
        vector = np.full(self.site_width, neutral, np.float32)
        vector[self.elements] = values
        return Edit(self.site, kind, flushed(vector))

    def edit_from(self, vector: Floats, saved_dims: tuple[int, ...] | None, source: str) -> Edit:
        values = self._chosen(vector, saved_dims, source)
        if not np.isfinite(values).all():
            raise InputError(f"{source} has a NaN or an infinity")
        if self.entry.op == "add":
            with np.errstate(all="ignore"):
                values = times(values, self.entry.scale)
            if not np.isfinite(values).all():
                raise InputError(f"{source}, times {self.entry.scale}, is too large for float32")
        elif self.entry.op == "project_out":
            if not (length := math.sqrt(math.fsum(each * each for each in values.tolist()))):
                raise InputError(f"{source} is all zeros, so it has no direction to project out")
            values = (values.astype(np.float64) / length).astype(np.float32)
        return self.edit(values)

    def _chosen(self, vector: Floats, saved_dims: tuple[int, ...] | None, source: str) -> Floats:
        if saved_dims:
            places = {dim: place for place, dim in enumerate(saved_dims)}
            if lacking := [dim for dim in self.dims if dim not in places]:
                raise InputError(f"{source} did not save dim {lacking[0]}")
            return vector[[places[dim] for dim in self.dims]]
        if len(vector) not in (len(self.dims), self.width):
            chosen = f", of which {len(self.dims)} are chosen" * (len(self.dims) < self.width)
            raise InputError(f"{source} has {len(vector)} dims, but {self.stage.name} has {self.width}{chosen}")
        return vector if len(vector) == len(self.dims) else vector[list(self.dims)]


class _Patch(NamedTuple):
    key: str
    target: _Target
    rows: Rows
    saved_dims: tuple[int, ...] | None
    source: str

    def edits(self, sample: SampleKey, extent: Extent) -> dict[int, Edit]:
        try:
            rows = self.rows.at(sample, extent, self.target.entry.positions)
            return {place: self.target.edit_from(row, self.saved_dims, self.source) for place, row in rows.items()}
        except InputError as error:
            raise refuse(f"{self.key}.source", str(error)) from error


class InterventionNeeds:
    """What all the lists of a run or a call take, so that one plan can serve them."""

    def __init__(self) -> None:
        self.sites: tuple[EditSite, ...] = ()
        self.files: dict[Path, None] = {}
        self.has_warned = False


@dataclass(frozen=True, eq=False)
class Interventions:
    """A checked list, with each entry spelt out by layer. Immutable, so requests share it."""

    parts: tuple[tuple[PositionsChoice, Edit | _Patch], ...]
    needs: InterventionNeeds

    @cached_property
    def sites(self) -> tuple[EditSite, ...]:
        counts = Counter(part.site if isinstance(part, Edit) else part.target.site for _, part in self.parts)
        patched = {part.target.site for _, part in self.parts if isinstance(part, _Patch)}
        return covering_sites(EditSite(name, count, name in patched) for name, count in counts.items())

    @cached_property
    def has_patches(self) -> bool:
        """Only then can `edits` refuse a sample."""
        return any(site.varies_by_token for site in self.sites)

    def digest(self, record: str | int) -> bytes:
        """Tells apart those that may act differently on one prompt."""
        parts = [(at, part.digest if isinstance(part, Edit) else (part.source, record)) for at, part in self.parts]
        return hashlib.sha256(repr(parts).encode()).digest()

    def warn_of_unreached(self, record: str | int, extent: Extent, length: int) -> None:
        """Once for a run or a call. `length` is the most tokens that the sequence computes."""
        listed = (each for positions, _ in self.parts if isinstance(positions, tuple) for each in positions)
        if not self.needs.has_warned and (unreached := [p for p in listed if not 0 <= extent.absolute(p) < length]):
            self.needs.has_warned = True
            log.warning("prompt %r never reaches position %d, so no intervention acts there", record, unreached[0])

    def edits(self, sample: SampleKey, extent: Extent) -> SequenceEdits:
        placed: list[tuple[PositionsChoice, Edit | dict[int, Edit]]] = []
        for positions, part in self.parts:
            if isinstance(part, _Patch):
                placed.append((positions, part.edits(sample, extent)))
            elif isinstance(positions, tuple):
                placed.append((positions, dict.fromkeys(map(extent.absolute, positions), part)))
            else:
                placed.append((positions, part))

        def at(position: int) -> Iterator[Edit]:
            for positions, part in placed:
                if isinstance(part, dict):
                    yield from [part[position]] if position in part else ()
                elif extent.includes(positions, position):
                    yield part

        prompt, generated = (
            tuple(part for positions, part in placed if isinstance(part, Edit) and positions in (None, side))
            for side in ("prompt", "generated")
        )
        listed = {position for _, part in placed if isinstance(part, dict) for position in part}
        return SequenceEdits(prompt, generated, extent.generated_from, {each: tuple(at(each)) for each in listed})


class InterventionLoader:
    """Checks lists against one model."""

    def __init__(self, graph: Callable[[], Graph]) -> None:
        self._graph = cache(graph)
        self._standing: Interventions | None = None
        self._positions = 0
        self.needs = InterventionNeeds()

    def configured(self, entries: Sequence[InterventionConfig], positions: int) -> "InterventionLoader":
        loader = copy(self)
        loader._positions = positions
        loader._standing = loader._load(entries, {})
        return loader

    def for_call(self, given: Any) -> "InterventionLoader":
        loader = copy(self)
        loader.needs = InterventionNeeds()  # so that a call that cannot fit leaves no trace
        loader._standing = loader.choose(given)
        return loader

    def choose(self, given: Any) -> Interventions | None:
        """Those of a record or a call, as plain values; or for None, the config's."""
        if given is None:
            return self._standing
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise refuse(KEY, f"must be a list, not {given!r:.60}")
        arrays = {
            n: each["source"]
            for n, each in enumerate(given)
            if isinstance(each, Mapping) and is_array(each.get("source"))
        }
        trees = [plain_tree({**each, "source": "array"} if n in arrays else each) for n, each in enumerate(given)]
        if faults := find_faults(trees, "interventions.json"):
            raise ConfigError(Fault(f"{KEY}.{key}", problem) for key, problem in faults)
        return self._load([from_tree(InterventionConfig, tree) for tree in trees], arrays)

    def _load(self, entries: Sequence[InterventionConfig], arrays: dict[int, Any]) -> Interventions | None:
        parts, faults = [], list[Fault]()
        for index, entry in enumerate(entries):
            try:
                parts += [(entry.positions, part) for part in self._parts(entry, f"{KEY}.{index}", arrays.get(index))]
            except ConfigError as error:
                faults += error.faults
        if faults:
            raise ConfigError(faults)
        if not parts:
            return None
        loaded = Interventions(tuple(parts), self.needs)
        self.needs.sites = covering_sites((*self.needs.sites, *loaded.sites))
        return loaded

    def _parts(self, entry: InterventionConfig, key: str, array: Any) -> list[Edit | _Patch]:
        targets = self._targets(entry, key)
        if entry.op == "zero" or entry.op == "scale":
            if entry.op == "scale" and abs(entry.scale) > float(np.finfo(np.float32).max):
                raise refuse(f"{key}.scale", f"{entry.scale} is too large for float32")
            return [target.edit(entry.scale if entry.op == "scale" else 0.0) for target in targets]
        try:
            source = open_source(entry.source) if array is None else array_source(array)
            self.needs.files |= dict.fromkeys(source.files)
            return [_part(key, target, source) for target in _served(targets, source)]
        except InputError as error:
            raise refuse(f"{key}.source", str(error)) from error

    def _targets(self, entry: InterventionConfig, key: str) -> list[_Target]:
        if reason := _READ_ONLY.get(entry.stage):
            raise refuse(f"{key}.stage", f"{entry.stage} can only be probed: {reason}")
        if isinstance(entry.positions, tuple) and (last := max(entry.positions, key=abs)) not in range(
            -self._positions, self._positions
        ):
            raise refuse(f"{key}.positions", f"position {last} is past kv_cache.max_seq_len={self._positions}")
        graph, targets = self._graph(), []
        for stage in chosen_stages(graph.stages, entry.stage, entry.layers, key):
            value, width = graph.stages[stage].value, stage_width(graph, stage)
            if entry.op == "project_out" and value.depth > 1:
                problem = (
                    f"in layer {stage.layer}, {stage.name} holds other experts for each token, so it has no directions"
                )
                raise refuse(f"{key}.stage", f"{problem}; use ffn_out")
            dims = chosen_dims(graph, stage, width, entry.dims, key)
            elements = elements_of(graph, stage, dims)
            targets.append(
                _Target(entry, stage, value.name, value.width * value.depth, width, dims or range(width), elements)
            )
        return targets


def _served(targets: list[_Target], source: Source) -> list[_Target]:
    """With `layers: null`, a source that has its own layers acts in those."""
    layers, stage = [target.stage.layer for target in targets], targets[0].stage.name
    is_left_open, own = targets[0].entry.layers is None, list(source.by_layer)
    if source.is_for_any_layer:
        if source.named_layer is None or not is_left_open or layers == [None]:
            return targets
        own = [source.named_layer]
    if is_left_open:
        if foreign := [layer for layer in own if layer not in layers]:
            where = "outside the layers" if foreign[0] is None else f"for layer {foreign[0]}"
            raise InputError(f"{source.name} has a vector {where}, where this model has no {stage}")
    elif lacking := [layer for layer in layers if layer not in own]:
        raise InputError(f"{source.name} has nothing for layer {lacking[0]}; its layers are {own}")
    return [target for target in targets if target.stage.layer in own]


def _part(key: str, target: _Target, source: Source) -> Edit | _Patch:
    values, saved_dims = source.by_layer[None if source.is_for_any_layer else target.stage.layer]
    if isinstance(values, Rows):
        return _Patch(key, target, values, saved_dims, source.name)
    return target.edit_from(values, saved_dims, source.name)
