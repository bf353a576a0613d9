import functools

import pytest

from tests.support import networks
from tests.support.adapters import write_peft


@pytest.fixture
def build(checkpoints):
    """A config on the plain tiny checkpoint, from a task's name, records, overrides and the task's fields."""
    return functools.partial(networks.config, checkpoints("plain"))


@pytest.fixture
def lines(build):
    return lambda *arguments, **task: networks.outcome(build(*arguments, **task))[0]


@pytest.fixture(scope="session")
def loras(tmp_path_factory):
    return [write_peft(tmp_path_factory.mktemp("lora") / f"lora{seed}", seed) for seed in (1, 2)]
