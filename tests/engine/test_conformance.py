"""The known-answer test passes where the arithmetic holds, and fails without what keeps it."""

import json
from pathlib import Path

import jinja2
import pytest

import doppler_engine as de
from doppler_engine.backends.gpu import shaders
from doppler_engine.loading import conformance
from doppler_engine.loading.devices import ONLY_RANK, Decisions, resolve_device
from tests.support.marks import EXACT_IN_SOFTWARE, GPU, ON_GPU

pytestmark = pytest.mark.usefixtures("compiler")


def conforms(*overrides):
    return conformance.conforms(resolve_device(de.load_config(None, overrides), Decisions(), ONLY_RANK))


def conforming(adapter):
    return EXACT_IN_SOFTWARE if adapter.is_software else [ON_GPU]


@pytest.mark.parametrize("arithmetic", ["arithmetic=float32", "arithmetic=int8"])
def test_the_compiled_kernels_conform_and_numpys_do_not(arithmetic):
    assert conforms("backend=numpy", arithmetic)
    assert not conforms("backend=numpy", "kernels=numpy", arithmetic)


def test_a_device_is_tested_once_and_the_receipt_says_where_the_bits_hold(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tested, test = [], conformance.conforms
    monkeypatch.setattr(conformance, "conforms", lambda config: tested.append(config) or test(config))
    runs = [de.run(configure(f"kernels={kernels}")) for kernels in ("compiled", "compiled", "numpy")]
    records = [json.loads((run.dir / "receipt.json").read_text())["arithmetic"] for run in runs]
    expected = {"name": "float32", "version": 1, "same_bits_on": "every conforming device", "float32_matrices": None}
    assert records[0] == records[1] == expected
    assert (records[2]["same_bits_on"], len(tested)) == ("this device", 1)


@pytest.mark.thorough
def test_a_gpus_run_replays_as_identical_on_the_cpu(adapter, doppler, experiment):
    doppler("run", experiment, *conforming(adapter), "sampling.temperature=1", "output.dir=gpu")
    assert json.loads(Path("gpu/receipt.json").read_text())["arithmetic"]["same_bits_on"] == "every conforming device"
    status, out, _ = doppler("replay", "gpu", "backend=numpy")
    assert (status, out.splitlines()[0], "device.name" in out) == (0, "identical (1 sample)", True)


@pytest.mark.thorough
def test_devices_check_fails_without_the_software_fma(adapter, doppler):
    status, out, _ = doppler("devices", "--check")
    assert "usable cores\n       conforms\n" in out
    if adapter.is_software:
        assert (status, "does not conform, but does with kernels=portable kernels.fma=software" in out) == (1, True)


def test_a_device_that_cannot_run_the_test_does_not_hide_the_others(adapter, doppler, monkeypatch):
    def conforms(config):
        if config.backend.name != "numpy":
            raise de.RunError("the device was lost")
        return True

    monkeypatch.setattr(conformance, "conforms", conforms)
    status, out, _ = doppler("devices", "--check")
    assert status == 1
    assert "cannot run the test: the device was lost\n" in out
    assert "usable cores\n       conforms\n" in out


@pytest.mark.hardware
def test_the_test_fails_without_pins(adapter, monkeypatch):
    if GPU == "cuda" or adapter.is_software:
        pytest.skip("NVRTC is told to keep the order, and the software `fma`'s flushing keeps it too")
    environment = shaders._environment()

    def unpinned(name):
        return environment.loader.get_source(environment, name)[0].replace("batch.token_count >> 31u", "0u")

    assert conforms(*conforming(adapter))
    monkeypatch.setattr(
        shaders, "_environment", lambda: environment.overlay(loader=jinja2.FunctionLoader(unpinned), cache_size=0)
    )
    shaders.specialise.cache_clear()
    try:
        assert not conforms(*conforming(adapter))
    finally:
        shaders.specialise.cache_clear()
