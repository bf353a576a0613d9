"""Each energy's terms and gradient over a band of cells, rounded as in kernels/fragments/energy/."""

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.energy import L2, Flag, Quintel, Terms
from doppler_engine.backends.numpy.fixed_order import strided_sum

_TERMS = len(Terms._fields)


class L2Energy:
    def __init__(self, energy: L2) -> None:
        self._energy = energy
        self._target = np.tile(energy.target.astype(np.float32), energy.cells // len(energy.target))

    def terms(self, state: Floats, band: slice) -> Floats:
        return np.asarray(np.square(state[band] - self._target[band])[None])

    def components(self, sums: Floats) -> Floats:
        return sums * np.float32(self._energy.mean_factor)

    def gradient(self, state: Floats, band: slice, sums: Floats) -> Floats:
        return np.float32(self._energy.scale) * (state[band] - self._target[band])

    def row_sums(self, state: Floats) -> Floats:
        terms = np.stack([np.square(state - self._target), state * self._target])
        return strided_sum(terms.reshape(2, -1, len(self._energy.target))).T


class QuintelEnergy:
    def __init__(self, energy: Quintel) -> None:
        self._energy, self._flags = energy, energy.flags
        self._weights = np.array(energy.weights, np.float32)
        self._center = energy.size // 2 * (energy.size + 1)
        cells = np.arange(energy.cells, dtype=np.int32).reshape(energy.size, energy.size)
        images = {Flag.MIRROR_X: cells[:, ::-1], Flag.MIRROR_Y: cells[::-1], Flag.DIAGONAL: cells.T}
        self._images = [image.ravel() for flag, image in images.items() if flag in energy.flags]

    def terms(self, state: Floats, band: slice) -> Floats:
        values = state[band]
        terms = np.zeros((_TERMS, len(values)), np.float32)
        symmetry, count, center, binarize = terms
        for image in self._images:
            symmetry += np.square(values - state.take(image[band]))
        count += values - np.float32(self._energy.count_share)
        if self._holds_center(band):
            center[self._center - band.start] = np.square(self._center_gap(state))
        if Flag.BINARIZE in self._flags:
            binarize += values * (1 - values)
        return terms

    def components(self, sums: Floats) -> Floats:
        symmetry, _, center, binarize = sums
        # Both cells of a pair are in the sum, and the pair counts once.
        terms: Floats = np.array([0.5 * symmetry, np.square(self._count_excess(sums)), center, binarize])
        return self._weights * terms

    def gradient(self, state: Floats, band: slice, sums: Floats) -> Floats:
        values, (symmetry, count, center, binarize) = state[band], self._weights
        gaps = np.zeros_like(values)
        for image in self._images:
            gaps += values - state.take(image[band])
        gradient: Floats = symmetry * (2 * gaps) + count * (2 * self._count_excess(sums))
        if self._holds_center(band):
            gradient[self._center - band.start] += center * (2 * self._center_gap(state))
        if Flag.BINARIZE in self._flags:
            gradient += binarize * (1 - 2 * values)
        return gradient

    def _holds_center(self, band: slice) -> bool:
        return Flag.CENTER in self._flags and band.start <= self._center < band.stop

    def _center_gap(self, state: Floats) -> np.float32:
        return np.float32(state[self._center]) - np.float32(self._energy.center_target)

    def _count_excess(self, sums: Floats) -> np.float32:
        return np.float32(sums[1] - np.float32(self._energy.count_remainder) if Flag.COUNT in self._flags else 0)
