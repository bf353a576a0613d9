"""Relaxations on a backend, runs of the task, and the board's energy written out plainly."""

from contextlib import closing
from itertools import product
from typing import NamedTuple

import numpy as np

import doppler_engine as de
from doppler_engine.loading.devices import ONLY_RANK, Decisions, resolve_device
from doppler_engine.tasks.energy.config import AdamConfig, DescentConfig, LoopConfig
from doppler_engine.tasks.energy.relaxation import STORED_AS, Flag, RelaxationSpec, Stop
from doppler_engine.tasks.energy.task import relaxation_on

DESCENT = DescentConfig("descent", 0.1)
ADAM = AdamConfig("adam", 0.1, 0.9, 0.999, 1e-8)
WITH_ADAM = "optimizer={name:adam,beta1:0.9,beta2:0.999,eps:1e-8}"
ALL_FLAGS = Flag(63)


class Relaxed(NamedTuple):
    energies: np.ndarray
    components: np.ndarray
    stop: Stop
    state: np.ndarray
    gradient: np.ndarray


def config(*overrides, task="energy"):
    """A key that names no section is the problem's."""
    sections = ("task.", "backend", "seed", "output", "model", "kernels", "sampling")
    keyed = [each if each.startswith(sections) else f"task.problem.{each}" for each in overrides]
    return de.load_config(None, [f"task={task}", *keyed])


def resolved(*overrides):
    return resolve_device(config(*overrides), Decisions(), ONLY_RANK)


def spec_of(energy, steps=0, optimizer=DESCENT, clamp=None, dtype="f32"):
    return RelaxationSpec(energy, dtype, optimizer, clamp, LoopConfig(steps, 0, None, None, 1, 64))


def relax(device, spec, state):
    with closing(relaxation_on(device, spec)) as relaxation:
        relaxation.start(np.asarray(state, STORED_AS[spec.dtype]))
        reports = [relaxation.advance()]
        while reports[-1].stop == Stop.RUNNING:
            reports.append(relaxation.advance())
        energies = np.concatenate([report.energies for report in reports])
        return Relaxed(energies, *reports[-1][1:], relaxation.read_state(), relaxation.read_gradient())


def assert_same(first, second):
    for name, own, other in zip(Relaxed._fields, first, second, strict=True):
        np.testing.assert_array_equal(own, other, name, strict=True)


def plain_components(energy, state):
    """In float64, a pair at a time."""
    x, last, flags = np.asarray(state, float).reshape(energy.size, -1), energy.size - 1, energy.flags
    symmetry = 0.0
    for i, j in product(range(energy.size), repeat=2):
        symmetry += (Flag.MIRROR_X in flags and j < last - j) * (x[i, j] - x[i, last - j]) ** 2
        symmetry += (Flag.MIRROR_Y in flags and i < last - i) * (x[i, j] - x[last - i, j]) ** 2
        symmetry += (Flag.DIAGONAL in flags and i < j) * (x[i, j] - x[j, i]) ** 2
    count = (Flag.COUNT in flags) * (x.sum() - energy.count_target) ** 2
    center = (Flag.CENTER in flags) * (x[energy.size // 2, energy.size // 2] - energy.center_target) ** 2
    binarize = (Flag.BINARIZE in flags) * (x * (1 - x)).sum()
    return np.multiply(energy.weights, [symmetry, count, center, binarize])
