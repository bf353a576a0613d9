import math
import time

import pytest

from doppler_engine.engine.core import EngineCore
from tests.support.serving import serving, tiny_overrides

LIMITS = ("server.max_body_bytes=20000", "server.max_choices=8", "server.max_schema_chars=1000")


@pytest.fixture(scope="session")
def server(checkpoints):
    """One for all tests that leave its config as it is."""
    with serving(
        tiny_overrides(checkpoints("plain"), "server.model_name=tiny", "scheduler.max_batch=33", *LIMITS)
    ) as client:
        yield client


@pytest.fixture
def serve(checkpoints):
    """Opens another, with further overrides."""
    return lambda *changes: serving(tiny_overrides(checkpoints("plain"), "server.model_name=tiny", *changes))


class Brake:
    """Engines take only so many more `steps`. They still read their messages."""

    steps = math.inf

    def release(self):
        self.steps = math.inf


@pytest.fixture
def brake(monkeypatch):
    brake, step = Brake(), EngineCore.step

    def braked(core):
        if brake.steps > 0:
            brake.steps -= 1
            step(core)
        else:
            core._end_dropped()
            time.sleep(0.005)

    monkeypatch.setattr(EngineCore, "step", braked)
    return brake
