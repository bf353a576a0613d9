"""Adding the updates of a step's adapters to its products."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.numpy.kernel_set import KernelSet, Update
from doppler_engine.backends.step import Step
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation


class HeldAdaptation:
    def __init__(self, adaptation: Adaptation, products: Sequence[ops.MatMul], kernels: KernelSet[Any]) -> None:
        self.updates: dict[ops.MatMul, list[tuple[slice, Update]]] = {op: [] for op in products}
        self.bytes = 0
        for op in products:
            for part, stop in zip(op.stacks[0], accumulate(part.outputs for part in op.stacks[0]), strict=True):
                if matrices := adaptation.matrices(part.site):
                    self.updates[op].append((slice(stop - part.outputs, stop), kernels.update(*matrices)))
                    self.bytes += sum(matrix.nbytes for matrix in matrices)


class AdaptedTokens:
    """Those of a step's tokens that have one adaptation."""

    def __init__(self, held: HeldAdaptation, tokens: Ints, step: Step) -> None:
        self._held, self._step = held, step
        self._tokens = tokens if len(tokens) < len(step.positions) else slice(None)

    def add_updates(self, op: ops.MatMul, x: Floats, y: Floats) -> None:
        own = self._tokens
        for outputs, update in self._held.updates[op]:
            y[own, outputs] += update(x[own], self._step.positions[own], self._step.token_class)


def adapted_tokens(step: Step, held: dict[bytes, HeldAdaptation]) -> list[AdaptedTokens]:
    groups = []
    for digest in dict.fromkeys(step.adaptations.values()):
        sequences = [sequence for sequence, own in step.adaptations.items() if own == digest]
        groups.append(AdaptedTokens(held[digest], np.flatnonzero(np.isin(step.sequences, sequences)), step))
    return groups
