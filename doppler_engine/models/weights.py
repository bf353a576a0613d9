"""A checkpoint's tensors by their role in the model, with an account of which were used."""

import logging
from fnmatch import fnmatchcase

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError
from doppler_engine.graph.ops import Norm, Projection
from doppler_engine.models.family import Family
from doppler_engine.models.spec import ModelSpec

log = logging.getLogger(__name__)


class Weights:
    def __init__(self, checkpoint: Checkpoint, family: Family, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        self._family = family
        self._spec = spec
        self._unused = checkpoint.tensor_names()

    def _take(self, role: str, layer: int | None, suffix: str, *shape: int) -> Tensor:
        name = f"{self._family.tensors[role].format(layer=layer)}.{suffix}"
        self._unused.discard(name)
        return self._checkpoint.tensor(name, shape)

    def _is_unused(self, role: str) -> bool:
        return f"{self._family.tensors[role]}.weight" in self._unused

    def embedding(self) -> Tensor:
        # A tied model may store its one matrix under either name.
        as_head = self._spec.tied_head and self._is_unused("head") and not self._is_unused("embedding")
        return self._take("head" if as_head else "embedding", None, "weight", self._spec.vocabulary, self._spec.hidden)

    def norm(self, role: str, layer: int | None) -> Norm:
        return Norm(self._take(role, layer, "weight", self._spec.hidden), self._spec.norm_eps)

    def projection(self, role: str, layer: int | None, outputs: int, inputs: int, bias: bool) -> Projection:
        weight = self._take(role, layer, "weight", outputs, inputs)
        return Projection(weight, self._take(role, layer, "bias", outputs) if bias else None)

    def head(self, embedding: Tensor) -> Projection:
        tied = Projection(embedding, None)
        if self._spec.tied_head and not self._is_unused("head"):
            return tied
        stored = self.projection("head", None, self._spec.vocabulary, self._spec.hidden, bias=False)
        if self._spec.tied_head:
            if stored.weight.equals(embedding):
                return tied
            log.warning("config.json ties the head to the embedding, but %s differs and is used", stored.weight.name)
        return stored

    def refuse_unused(self) -> None:
        derived = self._family.derived_tensors
        unused = sorted(name for name in self._unused if not any(fnmatchcase(name, pattern) for pattern in derived))
        if unused:
            more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
            raise InputError(
                f"{self._checkpoint.source} has tensors that the model does not use: {', '.join(unused[:5])}{more}"
            )
