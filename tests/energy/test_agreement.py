"""The backends give the same numbers, and a device gives them on every run."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.loading.devices import open_backend
from doppler_engine.tasks.energy.config import ClampConfig
from doppler_engine.tasks.energy.relaxation import GROUP_CELLS, L2, STORED_AS, L2Rows, Quintel, Terms
from doppler_engine.tasks.energy.task import relaxation_on
from tests.energy.support import ADAM, ALL_FLAGS, DESCENT, WITH_ADAM, assert_same, config, relax, resolved, spec_of
from tests.support.marks import hardware

# With so short a memory Adam never settles, and one other last bit grows until the boards differ.
RESTLESS_ADAM = replace(ADAM, beta2=0.9)
OPTIMIZERS = {"descent": DESCENT, "adam": ADAM, "restless": RESTLESS_ADAM}
LARGE_BOARD = ("size=1024", "symmetry.diagonal=true", "count.weight=1e-6", "binarize.weight=0.1", "loop.max_steps=100")


def board(size, steps, optimizer, dtype="f32"):
    energy = Quintel(size, ALL_FLAGS, Terms(1, 2 / size**2, 0.9, 0.01), size * size // 3, 1)
    state = np.random.default_rng(size).random(energy.cells)
    return spec_of(energy, steps, OPTIMIZERS[optimizer], ClampConfig(0, 1), dtype), state


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "steps", "optimizer", "dtype"),
    [
        (5, 64, "descent", "f32"),
        (9, 300, "restless", "f32"),
        (6, 64, "adam", "f16"),
        (191, 3, "adam", "f32"),  # two bands on the CPU, and more workgroups than the last sum has threads
        *(hardware(33, 3000, optimizer, dtype) for optimizer in OPTIMIZERS for dtype in STORED_AS),
    ],
)
def test_a_board_is_the_same_on_both_backends(cpu, gpu, size, steps, optimizer, dtype):
    spec, state = board(size, steps, optimizer, dtype)
    assert_same(relax(gpu, spec, state), relax(cpu, spec, state))


@pytest.mark.parametrize(
    ("cells", "steps", "optimizer"),
    [
        (1001, 40, "descent"),
        (1001, 100, "restless"),
        *(hardware(groups * GROUP_CELLS, 1, "descent") for groups in (65535, 65536, 65537)),
    ],
)
def test_an_l2_state_is_the_same_on_both_backends(cpu, gpu, cells, steps, optimizer):
    state, target = np.random.default_rng(0).standard_normal((2, cells), np.float32)
    spec = spec_of(L2(cells, target, 0.7), steps, OPTIMIZERS[optimizer])
    assert_same(relax(gpu, spec, state), relax(cpu, spec, state))


@pytest.mark.parametrize(("rows", "width"), [(7, 3), (3, 333), hardware(65537, 2), hardware(2, 1_000_000)])
def test_row_sums_are_the_same_on_both_backends(cpu, gpu, rows, width):
    values = np.random.default_rng(0).standard_normal((rows + 1, width), np.float32)
    sums = []
    for device in (cpu, gpu):
        with closing(relaxation_on(device, spec_of(L2Rows(rows * width, values[0], 1), 3))) as relaxation:
            relaxation.start(values[1:].ravel())
            relaxation.advance()
            sums.append(relaxation.read_row_sums())
    np.testing.assert_array_equal(*sums, strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        ["backend=numpy", "backend.threads=1"],
        ["backend=wgpu", "backend.encoding=public", "backend.max_workgroups=16", "backend.max_submit_gflop=1e-9"],
    ],
    ids=["numpy", "wgpu"],
)
def test_a_backends_settings_change_nothing(cpu, adapter, settings):
    spec, state = board(191, 2, "descent")
    with closing(open_backend(resolved(*settings))) as other:
        assert_same(relax(other, spec, state), relax(cpu, spec, state))


def test_starting_again_forgets_the_last_relaxation(device):
    spec, state = board(5, 8, "adam")
    with closing(relaxation_on(device, spec)) as relaxation:
        for values in (1 - state, state):
            relaxation.start(values.astype("f4"))
            relaxation.advance()
        assert relaxation.read_state().tolist() == relax(device, spec, state).state.tolist()


def test_buffers_are_freed_also_after_a_failure(gpu, monkeypatch):
    handle, (spec, state) = gpu.gpu.device, board(5, 2, "descent")
    before = handle.live_buffers
    relax(gpu, spec, state)
    assert handle.live_buffers == before

    def fail(size):
        raise MemoryError

    monkeypatch.setattr(handle, "create_readable", fail)
    with pytest.raises(MemoryError):
        relaxation_on(gpu, spec)
    assert handle.live_buffers == before


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", STORED_AS)
@pytest.mark.parametrize("optimizer", ["optimizer.name=descent", WITH_ADAM], ids=["descent", "adam"])
def test_a_1024_board_gives_the_same_bits_on_every_run(adapter, optimizer, dtype):
    settings = (*LARGE_BOARD, optimizer, f"task.dtype={dtype}", "backend=wgpu")
    runs = [de.run(config(*settings, f"loop.readback_every={every}")) for every in (64, 64, 64, 1, 7)]
    [line] = runs[0].results
    assert line.energy < line.history[0]["energy"] / 10
    for name in ("results.jsonl", "state.safetensors"):
        assert len({(run.dir / name).read_bytes() for run in runs}) == 1


@pytest.mark.hardware
@pytest.mark.parametrize("optimizer", ["optimizer.name=descent", WITH_ADAM], ids=["descent", "adam"])
def test_a_1024_board_is_the_same_on_both_backends(adapter, optimizer):
    runs = [de.run(config(*LARGE_BOARD, optimizer, f"backend={name}")) for name in ("numpy", "wgpu")]
    np.testing.assert_array_equal(*(load_file(run.dir / "state.safetensors")["state"] for run in runs))
    assert runs[0].results[0].history == runs[1].results[0].history
