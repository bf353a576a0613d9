"""Combining LoRA adapters, and matching their matrices to a graph's projections."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.adapters.adapter import LoraAdapter, LowRank, Target, bare_module
from doppler_engine.errors import InputError
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.parts import Site


@dataclass(frozen=True, eq=False)
class Adaptation:
    """The adapters that a sequence runs with, each at a scale. Their updates add up."""

    parts: tuple[tuple[LoraAdapter, float], ...]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr([(adapter.digest, float(scale)) for adapter, scale in self.parts]).encode()).digest()

    def rank(self, site: Site | None) -> int:
        return sum(len(update.a) for update, _, _ in self._updates(site))

    def matrices(self, site: Site | None) -> tuple[Floats, Floats] | None:
        """A site's LoRA A and B, with the scales folded into B. Several adapters are concatenated along the rank."""
        if not site or not (updates := self._updates(site)):
            return None
        a = np.concatenate([update.a for update, _, _ in updates])
        b = [
            (update.b[site.rows(len(update.b) // site.period * site.run)] if is_module else update.b)
            * np.float32(update.scale * scale)
            for update, scale, is_module in updates
        ]
        return a if site.order is None else a.take(site.order, axis=1), np.concatenate(b, axis=1)

    def of_modules(self, graph: Graph) -> dict[str, tuple[Floats, Floats]]:
        """LoRA A and B of each adapted module, whole and in the checkpoint's layout, with the scales folded into B."""
        found: dict[str, list[tuple[Floats, Floats]]] = {}
        for site, projection in graph.sites.items():
            for update, scale, is_module in self._updates(site):
                b = update.b * np.float32(update.scale * scale)
                if not is_module:  # it adapts one projection, which may be a part of a fused module
                    own, b = b, np.zeros((projection.outputs // site.run * site.period, len(update.a)), np.float32)
                    b[site.rows(len(own))] = own
                elif site.first:  # the module's first projection has brought it
                    continue
                found.setdefault(site.module, []).append((update.a, b))
        return {
            module: (np.vstack([a for a, _ in each]), np.hstack([b for _, b in each])) for module, each in found.items()
        }

    def _updates(self, site: Site | None) -> list[tuple[LowRank, float, bool]]:
        """A site's updates, each with its adapter's scale, and whether its B spans the whole of a fused module."""
        return [
            (adapter.updates[target], scale, is_module)
            for adapter, scale in self.parts
            for target, is_module in (_targets(site) if site else ())
            if target in adapter.updates
        ]


def _targets(site: Site) -> list[tuple[Target, bool]]:
    return [(bare_module(site.module), True), ((site.layer, site.role), False)]


def refuse_misfit(adapter: LoraAdapter, graph: Graph) -> None:
    """Refuses an adapter unless each of its matrices fits a projection, or is for a part that never runs."""
    shapes = {
        target: (projection.outputs // site.run * (site.period if is_module else site.run), projection.weight.shape[1])
        for site, projection in graph.sites.items()
        for target, is_module in _targets(site)
    }
    acting = {
        target: update
        for target, update in adapter.updates.items()
        if not any(fnmatchcase(f"{update.name}.weight", pattern) for pattern in graph.unused_tensors)
    }
    if not acting:
        raise InputError(
            f"adapter {adapter.source}: it adapts only parts that text never reaches, such as a vision tower"
        )
    for target, update in acting.items():
        if target not in shapes:
            raise InputError(
                f"adapter {adapter.source}: it adapts {update.name}, which is not among this model's attention and "
                "FFN projections; embeddings, the head and experts cannot be adapted"
            )
        if (own := (len(update.b), update.a.shape[1])) != shapes[target]:
            raise InputError(
                f"adapter {adapter.source}: it was made for another model, in which {update.name} has "
                f"{own[1]} inputs and {own[0]} outputs, not {shapes[target][1]} and {shapes[target][0]}"
            )
