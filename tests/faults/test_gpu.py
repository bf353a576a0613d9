"""A failure at each allocation, upload, submission and read of a whole run."""

import gc
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import wgpu
from wgpu.backends.wgpu_native import GPUBuffer, GPUDevice, GPUQueue

import doppler_engine as de
from doppler_engine.backends.gpu.wgpu.device import open_device
from doppler_engine.backends.gpu.wgpu.direct_queue import DirectQueue
from doppler_engine.config.sections import OutputConfig
from doppler_engine.experiments.store import StoredRun
from tests.support.faults import Trap
from tests.support.marks import hardware

PORTABLE = ("backend=wgpu", "kernels=portable")
KINDS = ("generate", "adapter", "draft", "trace", "score", "train", "network", "energy")
# At most, with a draft model. The results are whole by then, so a fault in these fails nothing.
CLOSING_CALLS = 6


def trap_gpu(patch, lasts, point):
    """A fault that lasts is a lost device, on which even closing fails."""
    trap = Trap(lambda: wgpu.GPUOutOfMemoryError("it was injected"), lasts, point)
    trap.set_on(patch, GPUDevice, "create_buffer", "create_bind_group", "create_query_set")
    trap.set_on(patch, GPUQueue, "write_buffer", "submit")
    trap.set_on(patch, GPUBuffer, "map_sync")
    trap.set_on(patch, DirectQueue, "_submit", "collect")
    return trap


@pytest.fixture
def device(wgpu_adapter):
    return open_device(wgpu_adapter, frozenset())


@pytest.mark.parametrize(
    ("kind", "encoding", "lasts", "stride"),
    [
        ("energy", "direct", True, 2),
        *(
            hardware(kind, encoding, lasts, 1)
            for kind in KINDS
            for encoding, lasts in (("direct", True), ("public", False))
        ),
    ],
)
def test_each_failure_is_named_and_frees_every_buffer(kind, encoding, lasts, stride, device, small_run, monkeypatch):
    config = small_run(kind, *PORTABLE[: 1 if kind == "energy" else 2], f"backend.encoding={encoding}")
    config, before = replace(config, output=OutputConfig(str(folder := Path("out").absolute()))), device.live_buffers
    with monkeypatch.context() as patch:
        counter = trap_gpu(patch, lasts, None)
        whole = (de.run(config).dir / "results.jsonl").read_bytes()
    for point in (*range(0, counter.calls, stride), None):
        shutil.rmtree(folder, ignore_errors=True)
        with monkeypatch.context() as patch:
            trap_gpu(patch, lasts, point)
            try:
                de.run(config)
                message = None
            except de.RunError as error:
                message = str(error)
        assert device.live_buffers == before, point
        if not message:
            assert point is None or point >= counter.calls - CLOSING_CALLS
            assert (StoredRun(folder).path / "results.jsonl").read_bytes() == whole
            continue
        assert re.fullmatch("the GPU failed while .*it was injected", message)
        assert not (folder / "results.jsonl").exists()
        assert not folder.exists() or whole.startswith((folder / "results.partial.jsonl").read_bytes())


def test_a_buffer_that_cannot_be_mapped_is_named(device, small_run, monkeypatch):
    Trap(lambda: RuntimeError("Could not map buffer"), True, 0).set_on(monkeypatch, GPUBuffer, "map_sync")
    with pytest.raises(de.RunError, match=r"the GPU failed while .*Could not map"):
        de.run(small_run("energy", "backend=wgpu", "backend.encoding=public"))


@pytest.mark.parametrize("kind", ["energy", hardware("train"), hardware("network")])
def test_every_kind_of_work_follows_the_encoding(kind, device, small_run, monkeypatch):
    results = []
    for encoding, barred in (("direct", "step_queue.encode_pass"), ("public", "direct_queue.DirectQueue")):
        with monkeypatch.context() as patch:
            patch.delattr(f"doppler_engine.backends.gpu.wgpu.{barred}")
            results.append(de.run(small_run(kind, "backend=wgpu", f"backend.encoding={encoding}")).results)
    assert results[0] == results[1]


@pytest.mark.hardware
def test_100_loads_and_10000_steps_leave_the_count_of_buffers_flat(device, configure):
    def counts():
        native = wgpu.diagnostics.wgpu_native_counts.get_dict()
        return device.live_buffers, *(native[kind]["count"] for kind in ("Buffer", "BindGroup", "Device"))

    config, closed, running = (
        configure(*PORTABLE, "sampling.stop_token_ids=[]", "sampling.max_tokens=201"),
        set(),
        set(),
    )
    for _ in range(100):
        with de.Engine(config) as engine:
            next(engine.stream("Hi"))
        del engine
        gc.collect()
        closed.add(counts())
    with de.Engine(config) as engine:
        for _ in range(50):
            assert len(engine.generate(["Hi"])[0].token_ids) == 201
            running.add(counts())
    assert len(closed) == len(running) == 1
