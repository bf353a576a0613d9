"""Interventions and the lens through CUDA."""

import pytest

from doppler_engine.loading import devices
from tests.interventions.test_bits import assert_harmless_edits_change_nothing, results_and_lens
from tests.support import tiny
from tests.support.marks import emulated_or_real


@pytest.fixture
def on_card(on_cuda, monkeypatch):
    """Overrides for whole runs. With no card to choose, the emulator passes for one."""
    from doppler_engine.backends.gpu.cuda.cards import CudaCard

    if not devices.cuda_cards()[0]:
        monkeypatch.setattr(devices, "cuda_cards", lambda: ([CudaCard("emulator", 0, 90, "none")], ""))
    return ["backend=cuda"]


@pytest.mark.usefixtures("compiler")
@emulated_or_real(["name"], [("granitemoe",)], [("plain",), ("qwen3_5",), ("lfm2",)])
def test_float32_gives_the_cpus_bits(on_card, name, checkpoints):
    found, expected = (results_and_lens(tiny.config(checkpoints(name), *each), name) for each in (on_card, []))
    assert found == expected


@emulated_or_real([], [], [()])
def test_harmless_edits_change_nothing_in_bfloat16(on_card, configure):
    assert_harmless_edits_change_nothing(configure(*on_card, "arithmetic=bfloat16", "sampling.max_tokens=3"))
