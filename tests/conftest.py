import functools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from doppler_engine.cli.main import main
from doppler_engine.config.load import config_yaml
from doppler_engine.loading import allocation, devices
from doppler_engine.loading.devices import adapters, obstacle_to_compiling
from tests.support import tiny
from tests.support.families import FAMILIES, write_family
from tests.support.marks import GPU, ON_GPU


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A software adapter compiles slowly, so a feature's GPU cases are `thorough`, unless a mark already sorts them."""
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        on_gpu = case.get("backend") == "wgpu" or case.get("kernel_set") in ("subgroup", "portable")
        if on_gpu and all(mark.name in ("parametrize", "usefixtures") for mark in item.iter_markers()):
            item.add_marker(pytest.mark.thorough)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"skipped under --fail-on-skip: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_reserved_gpu(monkeypatch):
    """In a Slurm job with a GPU, the tests on the CPU would be refused."""
    for name in set(allocation.ALLOCATION_VARIABLES) - {allocation.VISIBLE_DEVICES}:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _subnormals_survive():
    """Or the blame would fall on whichever later test first needs them."""
    yield
    assert sys.float_info.min / 4 > 0, "this thread was left flushing subnormals"


@pytest.fixture
def wgpu_adapter():
    if not adapters():
        pytest.skip("no WebGPU adapter; on Debian, mesa-vulkan-drivers gives a software one")
    return adapters()[0]


@pytest.fixture
def adapter(request):
    """That of the driver under test."""
    if GPU == "cuda":
        return SimpleNamespace(is_software=False, features={"subgroup"})
    return request.getfixturevalue("wgpu_adapter")


@pytest.fixture
def machine(monkeypatch):
    """Stands in for this machine: its WebGPU adapters, what its NVIDIA driver says, and its environment."""

    def machine(adapters, cards=None, cuda=(), **environment):
        for name in [name for name in os.environ if name.startswith("SLURM_") or name == allocation.VISIBLE_DEVICES]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(devices, "all_adapters", lambda: adapters)
        monkeypatch.setattr(devices, "allocation", functools.cache(devices.allocation.__wrapped__))
        monkeypatch.setattr(devices, "cuda_cards", lambda: (cuda, "it needs an extra"))
        monkeypatch.setattr(allocation, "probe_cards", lambda: cards)

    return machine


@pytest.fixture
def require_kernels(adapter):
    def require(name):
        if name == "subgroup" and "subgroup" not in adapter.features:
            pytest.skip(f"{adapter.name} has no subgroups")

    return require


@pytest.fixture
def compiler():
    if obstacle := obstacle_to_compiling():
        pytest.skip(f"no compiled kernels: {obstacle}")


@pytest.fixture(params=["numpy", "wgpu"])
def backend(request):
    """The override that selects each backend. A test may also ask for "blas": the CPU without compiled kernels."""
    if request.param == "blas":
        return "kernels=numpy"
    if request.param == "wgpu":
        request.getfixturevalue("adapter")
    return ON_GPU if request.param == "wgpu" else "backend=numpy"


@pytest.fixture(params=["compiled", "numpy", "subgroup", "portable"])
def kernel_set(request):
    """The overrides that select each bundled set of kernels."""
    if request.param == "compiled":
        request.getfixturevalue("compiler")
    if request.param in ("compiled", "numpy"):
        return ["backend=numpy", f"kernels={request.param}"]
    request.getfixturevalue("require_kernels")(request.param)
    return [ON_GPU, f"kernels={request.param}"]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `tiny.VARIANTS` or `FAMILIES`. Tests must not change it."""

    @functools.cache
    def checkpoint(name):
        folder = tmp_path_factory.mktemp(name)
        return write_family(folder, name) if name in FAMILIES else tiny.write_checkpoint(folder, **tiny.VARIANTS[name])

    return checkpoint


@pytest.fixture
def configure(checkpoints):
    """A config for the plain tiny checkpoint on NumPy, with further overrides."""
    return lambda *overrides: tiny.config(checkpoints("plain"), *overrides)


@pytest.fixture
def doppler(capsys):
    """Runs the command here, and returns its exit status, stdout and stderr."""

    def doppler(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return doppler


@pytest.fixture
def experiment(configure):
    """A complete config file for the plain tiny checkpoint."""
    Path("experiment.yaml").write_text(config_yaml(configure()))
    return "experiment.yaml"
