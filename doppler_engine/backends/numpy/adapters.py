"""Adding the updates of a step's adapters to its products."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.numpy.tiling import Tiling, alike_rows, by_tiles
from doppler_engine.backends.step import Step
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation


class HeldAdaptation:
    """BLAS must be on one thread while one is made."""

    def __init__(self, adaptation: Adaptation, products: Sequence[ops.Product], tile_tokens: int) -> None:
        self.updates: dict[ops.Product, list[tuple[slice, Floats, Floats]]] = {}
        for op in products:
            stops = accumulate(part.outputs for part in op.stacks[0])
            self.updates[op] = [
                (slice(stop - part.outputs, stop), *matrices)
                for part, stop in zip(op.stacks[0], stops, strict=True)
                if (matrices := adaptation.matrices(part.site))
            ]
        matrices_held = [matrix for updates in self.updates.values() for _, *both in updates for matrix in both]
        self.tile_rows = alike_rows({(len(matrix), matrix.shape[1]) for matrix in matrices_held}, tile_tokens, by_tiles)
        self.bytes = sum(matrix.nbytes for matrix in matrices_held)


class AdaptedTokens:
    """Those of a step's tokens that have one adaptation."""

    def __init__(self, held: HeldAdaptation, tokens: Ints, step: Step) -> None:
        self._held = held
        self._tokens = tokens if len(tokens) < len(step.positions) else slice(None)
        self._tiling = Tiling(step.positions[tokens], held.tile_rows) if step.token_class == "prompt" else None

    def add_updates(self, op: ops.Product, x: Floats, y: Floats) -> None:
        if not (updates := self._held.updates[op]):
            return
        own = self._tiling.scatter(x[self._tokens]) if self._tiling else x[self._tokens, :, None]
        for outputs, a, b in updates:
            if self._tiling:
                y[self._tokens, outputs] += self._tiling.gather(self._tiling.times(b, self._tiling.times(a, own)))
            else:
                y[self._tokens, outputs] += (b @ (a @ own))[:, :, 0]


def adapted_tokens(step: Step, held: dict[bytes, HeldAdaptation]) -> list[AdaptedTokens]:
    groups = []
    for digest in dict.fromkeys(step.adaptations.values()):
        sequences = [sequence for sequence, own in step.adaptations.items() if own == digest]
        groups.append(AdaptedTokens(held[digest], np.flatnonzero(np.isin(step.sequences, sequences)), step))
    return groups
