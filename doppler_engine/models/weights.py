"""Looking up a checkpoint's tensors by their role in the model, and tracking which were used."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np

from doppler_engine.artifacts import views
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError
from doppler_engine.graph.parts import Norm, Projection, Site, Stack
from doppler_engine.models.spec import ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where a role's weights may be stored. docs/families.md describes the fields."""

    name: str
    weight: str = ".weight"
    bias: str = ".bias"
    transposed: bool = False
    parts: int | list[int] = 1
    part: int = 0
    run: int | None = None

    def rows(self, outputs: int) -> tuple[int, int, int]:
        """For a role with that many outputs: its first row in the tensor, the rows of a run, and of a period."""
        shares = [1] * self.parts if isinstance(self.parts, int) else self.parts
        run, own = self.run or outputs, shares[self.part]
        return run * sum(shares[: self.part]) // own, run, run * sum(shares) // own


@dataclass(frozen=True)
class Layout:
    prefixes: list[str]
    places: dict[str, list[Place]]
    unused: list[str]

    def leaves_unused(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.unused)


class Weights:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        self._layout = layout
        self._spec = spec
        self.unused_patterns = tuple(layout.unused)
        self._stored = checkpoint.tensor_names()
        self._unused = set(self._stored)
        self._experts = 0
        self._fields: dict[str, str | int] = {}
        for prefix in (*layout.prefixes, layout.prefixes[0]):
            self._fields["prefix"] = prefix
            if self._find("final_norm"):
                break

    def of_layer(self, layer: int) -> Self:
        narrowed = copy(self)
        narrowed._fields = self._fields | {"layer": layer}
        return narrowed

    def of_expert(self, expert: int, experts: int) -> Self:
        narrowed = copy(self)
        narrowed._fields, narrowed._experts = self._fields | {"expert": expert}, experts
        return narrowed

    def _find(self, role: str) -> Place | None:
        if not (places := self._layout.places.get(role)):
            raise InputError(f"the family's file has no place for the tensor role {role}")
        return next((place for place in places if self._name(place, place.weight) in self._stored), None)

    def _place(self, role: str) -> Place:
        """Where a role is stored. The first place is the fallback, since random weights list no tensors."""
        return self._find(role) or self._layout.places[role][0]

    def _name(self, place: Place, suffix: str) -> str:
        return place.name.format_map(self._fields) + suffix

    def _take(self, role: str, is_bias: bool, shape: tuple[int, ...]) -> Tensor:
        place = self._place(role)
        name = self._name(place, place.bias if is_bias else place.weight)
        self._unused.discard(name)
        is_transposed, is_stacked = place.transposed and not is_bias, self._experts and "{expert}" not in place.name
        first, run, period = place.rows(shape[0])
        whole = (shape[0] // run * period, *shape[1:])
        stored = whole[::-1] if is_transposed else whole
        if is_stacked:
            tensor = views.entry(self._checkpoint.tensor(name, (self._experts, *stored)), int(self._fields["expert"]))
        else:
            tensor = self._checkpoint.tensor(name, stored)
        if is_transposed:
            tensor = views.transposed(tensor)
        return tensor if run == period else views.runs(tensor, first, run, period)

    def tensor(self, role: str, *shape: int) -> Tensor:
        return self._take(role, False, shape)

    def bias(self, role: str, width: int) -> Tensor:
        return self._take(role, True, (width,))

    def norm(self, role: str, width: int) -> Norm:
        spec = self._spec.norm
        bias = self.bias(role, width) if spec.is_layer_norm else None
        return Norm(self.tensor(role, width), spec.gain_offset, bias, spec.eps)

    def plain_norm(self, width: int) -> Norm:
        """An RMSNorm without a gain."""
        return Norm(views.of_array("ones", np.ones(width, np.float32)), 0.0, None, self._spec.norm.eps)

    def projection(self, role: str, outputs: int, inputs: int, bias: bool) -> Projection:
        weight = self.tensor(role, outputs, inputs)
        return Projection(weight, self.bias(role, outputs) if bias else None, self._site(role, outputs))

    def _site(self, role: str, outputs: int) -> Site | None:
        """Where LoRA attaches to a projection. None for experts and the head, which cannot be adapted."""
        if self._experts or "layer" not in self._fields:
            return None
        place = self._place(role)
        module = self._name(place, "")
        return Site(int(self._fields["layer"]), role, module, *place.rows(outputs))

    def stack(self, outputs: Mapping[str, int], inputs: int, bias: bool) -> Stack:
        return tuple(self.projection(role, width, inputs, bias) for role, width in outputs.items())

    def embedding(self) -> Tensor:
        # A tied model may store its one matrix under either name.
        as_head = self._spec.tied_head and self._find("head") and not self._find("embedding")
        return self.tensor("head" if as_head else "embedding", self._spec.vocabulary, self._spec.hidden)

    def head(self, embedding: Tensor) -> Projection:
        tied = Projection(embedding, None)
        if self._spec.tied_head and not (self._find("head") and self._find("embedding")):
            return tied
        stored = self.projection("head", self._spec.vocabulary, self._spec.hidden, bias=False)
        if self._spec.tied_head:
            if stored.weight.equals(embedding):
                return tied
            log.warning("config.json ties the head to the embedding, but %s differs and is used", stored.weight.name)
        return stored

    def refuse_unused(self) -> None:
        unused = sorted(name for name in self._unused if not self._layout.leaves_unused(name))
        # AutoGPTQ gives every projection a bias, of zeros where the model has none.
        unused = [name for name in unused if not (name.endswith(".bias") and self._checkpoint.is_zero_vector(name))]
        if unused:
            more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
            raise InputError(
                f"{self._checkpoint.source} has tensors that the model does not use: {', '.join(unused[:5])}{more}"
            )
