"""A failure at each call of the CUDA driver, in whole runs."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.config.sections import OutputConfig
from tests.faults.conftest import small_run  # noqa: F401
from tests.support.faults import Trap

_CALLS = ("cuMemAlloc", "cuMemAllocHost", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuLaunchKernelEx", "cuGraphLaunch")
_WAITS = ("cuGraphInstantiate", "cuEventSynchronize", "cuStreamSynchronize")
_POINTS = 40


@pytest.mark.hardware
@pytest.mark.parametrize("lasts", [False, True])
@pytest.mark.parametrize("kind", ["generate", "adapter", "draft", "trace", "score", "train", "network", "energy"])
def test_each_failure_is_named_and_frees_every_buffer(kind, lasts, card, small_run, monkeypatch):  # noqa: F811
    from doppler_engine.backends.gpu.cuda import cards, device

    def run(point):
        shutil.rmtree(folder, ignore_errors=True)
        with monkeypatch.context() as patch:
            (trap := Trap(lambda: cards.CudaError("it was injected"), lasts, point)).set_on(
                patch, device.cu, *_CALLS, *_WAITS
            )
            try:
                return (de.run(config).dir / "results.jsonl").read_bytes(), trap.calls
            except de.RunError as error:
                return str(error), trap.calls

    config = replace(small_run(kind, "backend=cuda"), output=OutputConfig(str(folder := Path("out").absolute())))
    run(None)  # the conformance test may come first
    before, (whole, calls), failures = device.open_card(card).live_buffers, run(None), 0
    for point in (*range(0, calls, 1 + calls // _POINTS), None):
        found, _ = run(point)
        assert device.open_card(card).live_buffers == before, point
        if found != whole:  # a failure while closing fails nothing
            assert re.fullmatch("the GPU failed while .*it was injected", found)
            assert not (folder / "results.jsonl").exists()
            failures += 1
    assert (found, failures > min(calls, _POINTS) // 3) == (whole, True)
