"""A relaxation on the CPU, with the steps, the rounding and the order of sums of kernels/energy/."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.digests import file_sha256
from doppler_engine.backends.cpu.backend import CpuBackend
from doppler_engine.tasks.energy.config import AdamConfig
from doppler_engine.tasks.energy.relaxation import (
    GROUP_CELLS,
    L2,
    QUAD,
    STORED_AS,
    THREADS,
    Flag,
    Progress,
    Quintel,
    Relaxation,
    RelaxationSpec,
    State,
    Stop,
    Terms,
)


def total(values: Floats) -> Floats:
    """Of the last axis, which holds four."""
    return values[..., 0] + values[..., 1] + values[..., 2] + values[..., 3]


def group_sums(terms: Floats) -> Floats:
    """A sum for each workgroup's part of the last axis. Each thread first adds its own four."""
    return _halved(total(_folded(terms, THREADS, QUAD)))


def strided_sum(terms: Floats) -> Floats:
    """Of the last axis, as one workgroup adds it. Unlike `sum`, `cumsum` promises to go in order."""
    return _halved(_folded(terms, THREADS).cumsum(axis=-2)[..., -1, :])


def inverse_root(values: Floats) -> Floats:
    guess = (np.uint32(0x5F375A86) - (values.view(np.uint32) >> 1)).view(np.float32)
    for _ in range(3):
        guess *= 1.5 - 0.5 * (values * guess * guess)
    return guess


def divided(values: Floats, positive: Floats) -> Floats:
    root = inverse_root(positive)
    return values * (root * root)


def _folded(terms: Floats, *block: int) -> Floats:
    """The last axis as blocks of that shape. Zeros fill up the last block."""
    *others, length = terms.shape
    if lacking := -length % math.prod(block):
        terms = np.concatenate([terms, np.zeros((*others, lacking), np.float32)], axis=-1)
    return terms.reshape(*others, -1, *block)


def _halved(terms: Floats) -> Floats:
    while half := terms.shape[-1] // 2:
        terms = terms[..., :half] + terms[..., half:]
    return terms[..., 0]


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


# What one thread takes at a time. It is whole workgroups, so it has no bearing on a sum's bits.
_BAND_CELLS = 128 * GROUP_CELLS


class CpuRelaxation(Relaxation):
    device_bytes = None

    def __init__(self, backend: CpuBackend, spec: RelaxationSpec) -> None:
        self._spec, self._workers = spec, backend.workers
        self._energy = L2Energy(spec.energy) if isinstance(spec.energy, L2) else QuintelEnergy(spec.energy)
        self._bands = [slice(first, first + _BAND_CELLS) for first in range(0, spec.energy.cells, _BAND_CELLS)]
        self.kernel_digests = {"energy/cpu.py": file_sha256(Path(__file__))}

    def start(self, state: State) -> None:
        optimizer = self._spec.optimizer
        self._state = state.astype(np.float32)
        self._gradient = np.zeros_like(self._state)
        self._moments = _Moments(optimizer, len(state)) if optimizer.name == "adam" else None
        self._step = self._best_step = 0
        self._best_energy = np.float32(np.inf)

    def advance(self) -> Progress:
        energies: list[np.float32] = []
        stop = Stop.RUNNING
        # An overflow is reported once, as the reason to stop.
        with np.errstate(all="ignore"):
            while stop == Stop.RUNNING and len(energies) < self._spec.loop.readback_every:
                components = self._evaluate()
                energies.append(components.cumsum()[-1])
                if (stop := self._stop_at(energies[-1])) == Stop.RUNNING:
                    self._update()
        return Progress(np.array(energies), components, stop)

    def _evaluate(self) -> Floats:
        """The energy's components. It leaves the gradient too."""
        energy, state = self._energy, self._state
        sums = strided_sum(self._joined(lambda band: group_sums(energy.terms(state, band))))
        self._gradient = self._joined(lambda band: energy.gradient(state, band, sums))
        return energy.components(sums)

    def _joined(self, of_band: Callable[[slice], Floats]) -> Floats:
        parts: dict[int, Floats] = {}
        self._workers.each(self._bands, lambda band: parts.update({band.start: of_band(band)}))
        return np.concatenate([parts[band.start] for band in self._bands], axis=-1)

    def _stop_at(self, energy: np.float32) -> Stop:
        loop = self._spec.loop
        if not np.isfinite(energy):
            return Stop.NOT_FINITE
        if loop.stall and self._best_energy - energy > np.float32(loop.stall.min_decrease):
            self._best_step, self._best_energy = self._step, energy
        if self._step >= loop.min_steps:
            if loop.threshold is not None and energy <= np.float32(loop.threshold):
                return Stop.CONVERGED
            if loop.stall and self._step - self._best_step >= loop.stall.steps:
                return Stop.STALLED
        return Stop.MAX_STEPS if self._step == loop.max_steps else Stop.RUNNING

    def _update(self) -> None:
        if self._moments:
            self._moments.count_step()
        self._workers.each(self._bands, self._move)
        self._step += 1

    def _move(self, band: slice) -> None:
        spec, gradient = self._spec, self._gradient[band]
        direction = self._moments.direction(gradient, band) if self._moments else gradient
        moved = self._state[band] - np.float32(spec.optimizer.step_size) * direction
        bounded = moved.clip(spec.clamp.min, spec.clamp.max) if spec.clamp else moved
        self._state[band] = bounded.astype(STORED_AS[spec.dtype], copy=False)

    def read_state(self) -> State:
        return self._state.astype(STORED_AS[self._spec.dtype])

    def read_gradient(self) -> Floats:
        return self._gradient

    def read_row_sums(self) -> Floats:
        assert isinstance(self._energy, L2Energy)
        with np.errstate(all="ignore"):
            return self._energy.row_sums(self._state)

    def close(self) -> None:
        """Its arrays go when it does."""


class _Moments:
    """Adam's running means of the gradient and of its square."""

    def __init__(self, adam: AdamConfig, cells: int) -> None:
        self._eps = np.float32(adam.eps)
        self._rates = np.array([[1 - adam.beta1], [1 - adam.beta2]], np.float32)
        self._moments = np.zeros((2, cells), np.float32)
        self._bias_corrections = np.zeros((2, 1), np.float32)

    def count_step(self) -> None:
        self._bias_corrections += self._rates * (1 - self._bias_corrections)

    def direction(self, gradient: Floats, band: slice) -> Floats:
        moments = self._moments[:, band]
        moments += self._rates * (np.stack([gradient, gradient * gradient]) - moments)
        mean, square = divided(moments, self._bias_corrections)
        return divided(mean, square * inverse_root(square) + self._eps)
