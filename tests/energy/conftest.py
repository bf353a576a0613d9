from contextlib import closing

import pytest

from doppler_engine.loading.devices import open_backend
from tests.energy.support import resolved


@pytest.fixture
def device(backend):
    """Each backend, open."""
    with closing(open_backend(resolved(backend))) as opened:
        yield opened


@pytest.fixture
def cpu():
    with closing(open_backend(resolved("backend=numpy", "backend.threads=3"))) as opened:
        yield opened


@pytest.fixture
def gpu(adapter):
    with closing(open_backend(resolved("backend=wgpu"))) as opened:
        yield opened
