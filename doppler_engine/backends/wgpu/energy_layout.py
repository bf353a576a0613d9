"""The structs of kernels/fragments/energy/, on the host."""

import struct
from typing import NamedTuple, Self

import numpy as np

from doppler_engine.arrays import Floats, Words
from doppler_engine.backends.energy import L2, Quintel, RelaxationSpec, Stop

_LARGEST = float(np.finfo(np.float32).max)
_NEVER = 0xFFFFFFFF
_PROGRESS = np.dtype(
    [
        ("sums", "<f4", 4),
        ("components", "<f4", 4),
        ("bias_corrections", "<f4", 2),
        ("evaluations", "<u4"),
        ("stop", "<u4"),
        ("best_step", "<u4"),
        ("best_energy", "<f4"),
    ]
)


def settings_words(spec: RelaxationSpec) -> Words:
    """What is off gets a value with which it never acts."""
    optimizer, clamp, loop = spec.optimizer, spec.clamp, spec.loop
    adam = (1 - optimizer.beta1, 1 - optimizer.beta2, optimizer.eps) if optimizer.name == "adam" else (0, 0, 0)
    bounds = (clamp.min, clamp.max) if clamp else (0, 0)
    threshold = -_LARGEST if loop.threshold is None else loop.threshold
    stall = (loop.stall.min_decrease, loop.stall.steps) if loop.stall else (0, _NEVER)
    counts = loop.min_steps, loop.max_steps, loop.readback_every, spec.energy.cells
    return _words("<8f6I", *adam, optimizer.step_size, *bounds, threshold, *stall, *counts, 0)


def problem_words(energy: Quintel | L2) -> Words:
    if isinstance(energy, L2):
        return _words("<2fI", energy.scale, energy.mean_factor, len(energy.target))
    targets = energy.count_share, energy.count_remainder, energy.center_target
    return _words("<4f2I3f", *energy.weights, energy.size, energy.flags, *targets)


def _words(layout: str, *values: float) -> Words:
    return np.frombuffer(struct.pack(layout, *values), np.uint32)


def progress_bytes(readback_every: int) -> int:
    return _PROGRESS.itemsize + 4 * readback_every


class DeviceProgress(NamedTuple):
    evaluations: int
    stop: Stop
    components: Floats
    energies: Floats

    @classmethod
    def read(cls, data: bytes) -> Self:
        header = np.frombuffer(data, _PROGRESS, count=1)[0]
        energies = np.frombuffer(data, np.float32, offset=_PROGRESS.itemsize)
        return cls(int(header["evaluations"]), Stop(int(header["stop"])), header["components"], energies)
