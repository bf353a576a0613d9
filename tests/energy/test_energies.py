"""Energies, gradients and optimisers against known values, on each backend."""

from contextlib import closing

import numpy as np
import pytest

from doppler_engine.tasks.energy.config import AdamConfig, ClampConfig, RandomValuesConfig
from doppler_engine.tasks.energy.relaxation import L2, STORED_AS, Flag, Quintel, Stop, Terms
from doppler_engine.tasks.energy.states import INITIAL_DRAWS, TARGET_DRAWS, mulberry32, values_of
from doppler_engine.tasks.energy.task import relaxation_on
from tests.energy.support import ALL_FLAGS, plain_components, relax, spec_of
from tests.support.marks import hardware

NORMAL = RandomValuesConfig("normal", 1.0)
STOCK_WEIGHTS = Terms(1, 0.2, 1, 0.01)
STOCK_BOARD = Quintel(5, Flag.MIRROR_X | Flag.MIRROR_Y | Flag.COUNT | Flag.BINARIZE, STOCK_WEIGHTS, 12, 1)


def test_the_stream_is_mulberry32():
    draws = [0.1844118326, 0.1899892513, 0.8104719922]
    assert mulberry32(1337, 0, 3) == pytest.approx(draws, abs=1e-10)
    assert values_of(NORMAL, 3, 1337, INITIAL_DRAWS) == pytest.approx([0.6770211, -0.4013548, -0.9518890], abs=1e-7)
    uniform = values_of(RandomValuesConfig("uniform", 3.0), 3, 1337, INITIAL_DRAWS)
    assert uniform == pytest.approx([3 * (2 * draw - 1) for draw in draws], abs=1e-9)
    assert mulberry32(2**32 + 1337, 1, 2) == pytest.approx(draws[1:], abs=1e-10)
    assert mulberry32(0, 0, 3).tolist() == mulberry32(0x6D2B79F5, 0, 3).tolist()


def test_a_target_is_independent_of_the_initial_state():
    initial, target = (values_of(NORMAL, 10_000, 7, first) for first in (INITIAL_DRAWS, TARGET_DRAWS))
    assert abs(np.corrcoef(initial, target)[0, 1]) < 0.04


def test_the_test_vector(device):
    state = [0.1, 0.9, 0.4, 0.7, 0.2, 0, 1, 0.5, 0.3]
    found = relax(device, spec_of(Quintel(3, ALL_FLAGS, STOCK_WEIGHTS, 4, 1)), state)
    assert found.components == pytest.approx([2.7, 0.002, 0.64, 0.0125], abs=1e-6)
    assert found.energies == pytest.approx([3.3545], abs=1e-6)
    assert found.gradient == pytest.approx([-2.352, 1.232, -0.358, 1.036, -1.554, -2.35, 4.43, 0.24, -1.556], abs=1e-6)


def test_the_reference_run_of_doppler_javascript(device):
    """It does not clamp the initial state, and reports the energy one update before the last."""
    found = relax(device, spec_of(STOCK_BOARD, 64, clamp=ClampConfig(0, 1)), values_of(NORMAL, 25, 1337, INITIAL_DRAWS))
    assert found.stop == Stop.MAX_STEPS
    assert found.energies[0] == pytest.approx(103.974, abs=5e-4)
    assert found.energies[63:] == pytest.approx([0.034714, 0.034676], abs=5e-7)
    assert found.state.sum() == pytest.approx(12.0066, abs=5e-5)


def test_the_reference_run_ends_in_a_local_minimum(cpu):
    found = relax(cpu, spec_of(STOCK_BOARD, 2000, clamp=ClampConfig(0, 1)), values_of(NORMAL, 25, 1337, INITIAL_DRAWS))
    assert found.energies[-1] == pytest.approx(0.0100, abs=5e-5)


def gradient_and_differences(device, spec, state):
    """The energies are quadratic, and sixteenths leave nothing to round, so central differences are exact."""
    step = 0.25
    with closing(relaxation_on(device, spec)) as relaxation:

        def energy_at(values):
            relaxation.start(values.astype(STORED_AS[spec.dtype]))
            return relaxation.advance().energies.item()

        moves = step * np.eye(len(state))
        differences = [(energy_at(state + move) - energy_at(state - move)) / (2 * step) for move in moves]
        return energy_at(state), relaxation.read_gradient().tolist(), differences


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(3, "f32"), *(hardware(size, "f32") for size in (1, 2, 4, 5, 6)), hardware(3, "f16"), hardware(4, "f16")],
)
def test_gradients_match_finite_differences_for_all_64_flag_sets(device, size, dtype):
    random = np.random.default_rng(size)
    for flags in map(Flag, range(64)):
        energy = Quintel(size, flags, Terms(1.5, 0.25, 3, 0.625), size * size // 2, 0.75)
        state = random.integers(0, 17, energy.cells) / 16
        found, gradient, differences = gradient_and_differences(device, spec_of(energy, dtype=dtype), state)
        assert gradient == differences, flags
        assert found == plain_components(energy, state).sum(), flags


def test_l2_descends_the_sum_of_the_energies_whose_mean_it_reports(device):
    state, target = np.random.default_rng(0).integers(-32, 32, (2, 8)) / 16
    mean, gradient, differences = gradient_and_differences(device, spec_of(L2(8, target.astype("f4"), 3)), state)
    assert mean == np.mean(3 * (state - target) ** 2 / 2)
    assert gradient == [8 * difference for difference in differences]


@pytest.mark.parametrize("size", [1, 2, 4, 17, 130])
def test_components_are_summed_across_workgroups(device, size):
    energy = Quintel(size, ALL_FLAGS, STOCK_WEIGHTS, size * size // 3, 0.375)
    state = np.random.default_rng(size).random(energy.cells, np.float32)
    assert relax(device, spec_of(energy), state).components == pytest.approx(plain_components(energy, state), rel=1e-6)


def test_the_count_of_a_million_cells_keeps_its_digits(cpu):
    state = np.random.default_rng(0).random(1024**2, np.float32)
    total = state.sum(dtype=np.float64)
    energy = Quintel(1024, Flag.COUNT, Terms(0, 0.5, 0, 0), round(total) - 1, 0)
    assert relax(cpu, spec_of(energy), state).gradient[0] == pytest.approx(total - energy.count_target, abs=1e-3)


def test_l2_has_its_closed_form(device):
    state, target = np.random.default_rng(0).normal(size=(2, 301)).astype("f4")
    found = relax(device, spec_of(L2(301, target, 2), 10), state)
    assert found.state == pytest.approx(target + 0.8**10 * (state - target), abs=1e-6)
    assert found.energies == pytest.approx(np.mean((state - target) ** 2) * 0.64 ** np.arange(11), rel=1e-5)


def test_adam_is_the_published_algorithm(device):
    adam = AdamConfig("adam", 0.05, 0.8, 0.99, 1e-3)
    initial, target = np.random.default_rng(0).normal(size=(2, 30)).astype("f4")
    initial[0] = target[0]  # its moments stay zero
    state, mean, square = initial.astype(float), 0, 0
    for step in range(1, 21):
        gradient = state - target
        mean = adam.beta1 * mean + (1 - adam.beta1) * gradient
        square = adam.beta2 * square + (1 - adam.beta2) * gradient**2
        state -= adam.step_size * mean / (1 - adam.beta1**step) / (np.sqrt(square / (1 - adam.beta2**step)) + adam.eps)
    assert relax(device, spec_of(L2(30, target, 1), 20, adam), initial).state == pytest.approx(state, abs=1e-6)


def test_an_f16_state_is_rounded_after_every_step(device):
    initial, target = np.random.default_rng(0).normal(size=(2, 301)).astype("f2")
    state = initial
    for _ in range(30):
        state = (state - np.float32(0.1) * (state.astype("f4") - target)).astype("f2")
    found = relax(device, spec_of(L2(301, target, 1), 30, dtype="f16"), initial)
    np.testing.assert_array_equal(found.state, state, strict=True)


@pytest.mark.parametrize("flags", [None, 3, {"mirror_x": True}])
def test_kernels_take_only_resolved_flags(flags):
    with pytest.raises(TypeError, match="resolved from the rules"):
        Quintel(3, flags, STOCK_WEIGHTS, 4, 1)
