"""A relaxation on the CPU. kernels/energy/ takes the same steps and stops by the same rule."""

from collections.abc import Callable

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.energy import (
    GROUP_CELLS,
    L2,
    STORED_AS,
    Progress,
    Relaxation,
    RelaxationSpec,
    State,
    Stop,
)
from doppler_engine.backends.interface import DeviceInfo
from doppler_engine.backends.numpy.energies import L2Energy, QuintelEnergy
from doppler_engine.backends.numpy.fixed_order import divided, group_sums, inverse_root, strided_sum
from doppler_engine.backends.numpy.workers import ThreadPool
from doppler_engine.config.energy_views import AdamConfig

# What one thread takes at a time. It is whole workgroups, so it has no bearing on a sum's bits.
_BAND_CELLS = 128 * GROUP_CELLS


class CpuRelaxation(Relaxation):
    device_bytes = None

    def __init__(self, spec: RelaxationSpec, workers: ThreadPool, device: DeviceInfo, digests: dict[str, str]) -> None:
        self._spec, self._workers = spec, workers
        self._energy = L2Energy(spec.energy) if isinstance(spec.energy, L2) else QuintelEnergy(spec.energy)
        self._bands = [slice(first, first + _BAND_CELLS) for first in range(0, spec.energy.cells, _BAND_CELLS)]
        self.device, self.kernel_digests = device, digests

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
