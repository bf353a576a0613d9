from dataclasses import replace

import pytest

from doppler_engine.config import sections
from doppler_engine.config.load import bundled_choice
from doppler_engine.loading import devices
from doppler_engine.loading.allocation import cuda_cards
from tests.support.plans import KERNEL_SETS, STOCK


@pytest.fixture
def card():
    cards, obstacle = cuda_cards()
    if not cards:
        pytest.skip(obstacle)
    return cards[0]


@pytest.fixture
def on_cuda(request, monkeypatch):
    """A config for hand-built graphs on a card, or on the emulator in its place."""
    if request.param == "card":
        request.getfixturevalue("card")
    else:
        from tests.support.emulator import Emulator

        monkeypatch.setattr(devices, "_open_device", lambda *settings: Emulator())

    def on_cuda(arithmetic="float32", **settings):
        backend = replace(bundled_choice("backend", "cuda", sections.BackendConfig), **settings)
        return replace(
            STOCK, arithmetic=sections.ArithmeticConfig(arithmetic), backend=backend, kernels=KERNEL_SETS["subgroup"]
        )

    return on_cuda
