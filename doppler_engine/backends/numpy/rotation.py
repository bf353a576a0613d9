"""RoPE."""

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.graph.parts import RopeTable


class Turns:
    """The angles of some tokens, looked up once for all layers."""

    def __init__(self, positions: Ints) -> None:
        self._positions = positions
        self._factors: dict[RopeTable, tuple[Floats, Floats, Ints]] = {}

    def turned(self, heads: Floats, rotation: RopeTable, tokens: slice, *, backwards: bool) -> Floats:
        """`heads` is [token, head, element], for those of the tokens."""
        if rotation not in self._factors:
            self._factors[rotation] = self._look_up(rotation, heads.shape[2])
        own, crossed, partners = self._factors[rotation]
        out = heads.take(partners, axis=2)
        out *= -crossed[tokens] if backwards else crossed[tokens]
        out += heads * own[tokens]
        return out

    def _look_up(self, rotation: RopeTable, width: int) -> tuple[Floats, Floats, Ints]:
        """What multiplies each element and its partner, and that partner."""
        first, second = rotation.pair_order(width)[: 2 * rotation.pairs].reshape(-1, 2).T
        cos, sin = rotation.table[self._positions, None].transpose(3, 0, 1, 2)
        own, partners = np.ones((len(self._positions), 1, width), np.float32), np.arange(width)
        crossed = np.zeros_like(own)
        own[..., first], crossed[..., first], partners[first] = cos, -sin, second
        own[..., second], crossed[..., second], partners[second] = cos, sin, first
        return own, crossed, partners
