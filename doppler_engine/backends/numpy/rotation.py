"""RoPE."""

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.graph.parts import Rotation


class Turns:
    """The angles of some tokens, looked up once for all layers."""

    def __init__(self, positions: Ints) -> None:
        self._positions = positions
        self._factors: dict[Rotation, tuple[Floats, Floats]] = {}

    def rotate(self, heads: Floats, rotation: Rotation, *, backwards: bool) -> None:
        """In place, on [token, head, element]."""
        if rotation not in self._factors:
            cos, sin = rotation.table[self._positions, None].transpose(3, 0, 1, 2)
            self._factors[rotation] = np.stack([cos, cos], axis=2), np.stack([-sin, sin], axis=2)
        own, swapped = self._factors[rotation]
        turned, rows = heads[..., : 2 * rotation.pairs], heads.shape[:2]
        halves = (
            turned.reshape(*rows, -1, 2).swapaxes(2, 3) if rotation.is_interleaved else turned.reshape(*rows, 2, -1)
        )
        crossed = halves[:, :, ::-1] * (-swapped if backwards else swapped)
        halves *= own
        halves += crossed
