"""Choosing a device, its limits, and giving its memory back."""

import threading
import time
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import wgpu

import doppler_engine as de
from doppler_engine.backends.gpu.wgpu import device as device_module
from doppler_engine.backends.gpu.wgpu import direct_queue
from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter
from doppler_engine.backends.gpu.wgpu.step_queue import StepQueue
from doppler_engine.config.load import config_yaml
from doppler_engine.loading import devices
from doppler_engine.loading.devices import Decisions
from tests.support import tiny
from tests.support.adapters import using, write_peft
from tests.support.processes import in_new_process

DISCRETE = GpuAdapter("Big Card via Vulkan", "discrete GPU", "1", frozenset({"subgroup"}), None)
INTEGRATED = GpuAdapter("Small Chip via Vulkan", "integrated GPU", "1", frozenset(), None)
SOFTWARE = GpuAdapter("llvmpipe via Vulkan", "software", "1", frozenset({"subgroup"}), None)
PORTABLE = ["backend=wgpu", "kernels=portable"]


@pytest.fixture
def resolve(machine):
    def resolve(adapters, *overrides):
        machine(adapters)
        return devices.resolve_device(
            de.load_config(None, overrides), decisions := Decisions(), devices.ONLY_RANK
        ), decisions.made

    return resolve


@pytest.mark.parametrize(
    ("adapters", "overrides", "chosen"),
    [
        ((), [], {"backend": "numpy", "kernels": "compiled"}),
        ((SOFTWARE,), [], {"backend": "numpy", "kernels": "compiled"}),
        ((), ["task=train", "task.data=texts.jsonl"], {"backend": "numpy", "kernels": "compiled"}),
        ((SOFTWARE,), ["backend=wgpu"], {"backend.adapter": SOFTWARE.name, "kernels": "subgroup"}),
        ((DISCRETE, INTEGRATED), [], {"backend": "wgpu", "backend.adapter": DISCRETE.name, "kernels": "subgroup"}),
        (
            (DISCRETE, INTEGRATED),
            ["backend=wgpu", "backend.adapter=small"],
            {"backend.adapter": INTEGRATED.name, "kernels": "portable"},
        ),
    ],
)
def test_each_choice_is_recorded_and_saved_as_its_value(adapters, overrides, chosen, resolve, compiler):
    config, decisions = resolve(adapters, *overrides)
    values = {made["key"]: made["value"] for made in decisions if made["key"] != "backend.threads"}
    of_this_cpu = [f"kernels.row_tile={values.pop('kernels.row_tile')}"] if chosen.get("backend") == "numpy" else []
    assert values == chosen
    assert all(made["reason"] for made in decisions)
    assert config.kernels == de.load_config(None, [f"kernels={chosen['kernels']}", *of_this_cpu]).kernels
    assert devices.resolve_device(config, again := Decisions(), devices.ONLY_RANK) == config
    assert again.made == []


@pytest.mark.parametrize(
    ("adapters", "overrides", "words"),
    [
        ((), ["backend=wgpu"], "no WebGPU adapter"),
        ((INTEGRATED,), ["kernels=subgroup"], "kernels.requires: Small Chip via Vulkan lacks subgroup"),
        ((INTEGRATED,), ["backend=wgpu", "backend.adapter=big"], "there are: Small Chip"),
        ((SOFTWARE,), ["kernels=portable"], "need backend=wgpu"),
    ],
)
def test_nothing_falls_back(adapters, overrides, words, resolve):
    with pytest.raises(de.ConfigError, match=words):
        resolve(adapters, *overrides)


@pytest.fixture
def device(wgpu_adapter):
    """The device that the portable kernels run on."""
    return device_module.open_device(wgpu_adapter, frozenset())


def test_the_portable_set_runs_on_a_device_opened_without_features(device):
    assert not {"subgroup", "shader-f16"} & set(device.handle.features)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["backend.max_binding_bytes=200000", "kv_cache.num_pages=1024"],
            r"KV cache needs 786,432 bytes.*kv_cache\.num_pages",
        ),
        (
            ["kernels.tiled_product.0.depth=128", "kernels.tiled_product.0.rows=128"],
            "tiled_matmul needs .* workgroup memory",
        ),
    ],
)
def test_what_exceeds_the_device_is_refused_before_anything_is_allocated(
    overrides, words, device, configure, monkeypatch
):
    monkeypatch.delattr(device_module.WgpuDevice, "create_buffer")
    with pytest.raises(de.ConfigError, match=words):
        de.Engine(configure(*PORTABLE, *overrides))


@pytest.mark.thorough
def test_loads_and_steps_leave_the_buffer_count_flat(device, configure):
    def native_buffers():
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["Buffer"]["count"]

    config, before = configure(*PORTABLE, "sampling.stop_token_ids=[]"), device.live_buffers
    for _ in range(3):
        de.Engine(config).close()
    assert device.live_buffers == before
    with de.Engine(replace(config, sampling=replace(config.sampling, max_tokens=100))) as engine:
        loaded = device.live_buffers, native_buffers()
        assert loaded[0] > before
        assert {(device.live_buffers, native_buffers()) for _ in engine.stream("Hi")} == {loaded}
    assert device.live_buffers == before


@pytest.mark.parametrize(
    ("method", "call"), [("_allocate", 1), ("_allocate", 30), ("fill", 9), ("bind", 5), ("create_readable", 2)]
)
def test_a_load_that_fails_half_way_frees_everything(method, call, device, configure, monkeypatch):
    original, calls = getattr(device_module.WgpuDevice, method), []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")
        return original(*arguments)

    before = device.live_buffers
    monkeypatch.setattr(device_module.WgpuDevice, method, failing)
    with pytest.raises(de.RunError, match=r"needs [\d,]+ bytes.*Not enough memory"):
        de.Engine(configure(*PORTABLE))
    assert device.live_buffers == before


@pytest.mark.thorough
def test_a_long_step_is_cut_into_short_submissions(device, configure, monkeypatch):
    sizes, submit = [], StepQueue.submit
    monkeypatch.setattr(
        StepQueue,
        "submit",
        lambda queue, *step: (sizes.append(len(step[1])), submit(queue, *step)),
    )
    config = configure(*PORTABLE, "backend.encoding=public", "backend.max_submit_gflop=0.002", "sampling.max_tokens=2")
    tiny.generate(config, [tiny.token_prompt(64)])
    prefill, decode = sizes
    assert prefill >= 5
    assert decode == 1


def test_after_a_failed_step_the_next_call_gets_a_new_plan(device, configure, monkeypatch):
    def lost(queue):
        raise wgpu.GPUError("device lost")

    with de.Engine(configure(*PORTABLE, "backend.encoding=public")) as engine:
        before, buffers = engine.generate(["Hi"]), device.live_buffers
        monkeypatch.setattr(StepQueue, "collect", lost)
        with pytest.raises(de.RunError, match="device lost"):
            engine.generate(["Hi"])
        monkeypatch.undo()
        assert (engine.generate(["Hi"]), device.live_buffers) == (before, buffers)


def test_where_nothing_can_be_compiled_auto_says_why_and_a_demand_is_refused(resolve, compiler, monkeypatch):
    from doppler_engine.backends.cpu.llvm import jit

    monkeypatch.setattr(jit.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(jit, "host", lambda: jit.Processor("ivybridge", frozenset({"f16c"}), ""))
    config, decisions = resolve(())
    assert config.kernels.name == "numpy"
    assert any("lacks avx2, fma" in made["reason"] for made in decisions)
    with pytest.raises(de.ConfigError, match="lacks avx2, fma; use kernels=numpy"):
        resolve((), "kernels=compiled")


@pytest.mark.parametrize(
    ("kernel_set", "most_bytes"),
    [("compiled", 350e6), ("numpy", 620e6), ("portable", 100e6)],
    indirect=["kernel_set"],
)
@pytest.mark.thorough
def test_loading_holds_no_second_copy_of_the_weights(kernel_set, most_bytes):
    """The 135M shape is 269 MB as stored, and 538 MB in float32."""
    small = ["kv_cache.max_seq_len=16", "kv_cache.num_pages=1", "scheduler.max_batch=1", "scheduler.prefill_chunk=1"]
    config = de.load_config(None, [*kernel_set, "model.source=random:135m", *small])
    tracemalloc.start()
    try:
        de.Engine(config).close()
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.thorough
def test_uploads_wait_before_wgpu_has_staged_much(device, monkeypatch):
    """wgpu keeps a host copy of each write until it has run, which tracemalloc cannot see."""
    staged, write, wait = [0], device.handle.queue.write_buffer, device.wait

    def counting_write(buffer, offset, data):
        staged[-1] += data.nbytes
        write(buffer, offset, data)

    monkeypatch.setattr(device.handle.queue, "write_buffer", counting_write)
    monkeypatch.setattr(device, "wait", lambda: (staged.append(0), wait()))
    de.Engine(de.load_config(None, [*PORTABLE, "model.source=random:135m", "scheduler.max_batch=1"])).close()
    assert sum(staged) > 269e6
    assert max(staged) <= 48 * 2**20


def test_ctrl_c_inside_the_mapping_callback_is_not_lost(device, configure, monkeypatch):
    class Interrupted(dict):
        def __setitem__(self, key, value):
            raise KeyboardInterrupt

    with de.Engine(configure(*PORTABLE)) as engine:
        monkeypatch.setattr("doppler_engine.backends.gpu.wgpu.direct_queue._mapped", Interrupted())
        with pytest.raises(KeyboardInterrupt):
            engine.generate(["Hi"])


@pytest.mark.thorough
def test_an_engine_works_on_a_thread_that_outlives_the_main_one(device, configure):
    config = configure(*PORTABLE)
    code = """import threading
from doppler_engine import Engine, load_config
def work():
    threading.main_thread().join()
    with Engine(load_config("late.yaml", [])) as engine:
        print(engine.generate(["Hi"])[0].token_ids)
threading.Thread(target=work).start()"""
    Path("late.yaml").write_text(config_yaml(config))
    assert in_new_process(code).stdout == f"{tiny.generate(config, ['Hi'])[0].token_ids}\n"


def test_no_commands_are_left_behind(device, configure):
    """wgpu does not free a command buffer that was finished and never submitted."""

    def command_buffers():
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["CommandBuffer"]["count"]

    before = command_buffers()
    with de.Engine(configure(*PORTABLE, "sampling.stop_token_ids=[]", "sampling.max_tokens=20")) as engine:
        engine.generate(["Hi"])
        list(islice(engine.stream("Left unread, with steps in flight"), 3))
    assert command_buffers() == before


@pytest.mark.thorough
def test_an_adapter_is_freed_only_after_the_held_step_is_finished(device, configure, monkeypatch):
    finish, freed_meanwhile = direct_queue._finish, []

    def slow_on_the_thread(encoder):
        if threading.current_thread() is not threading.main_thread():
            before = device.live_buffers
            time.sleep(0.1)
            freed_meanwhile.append(before - device.live_buffers)
        return finish(encoder)

    monkeypatch.setattr(direct_queue, "_finish", slow_on_the_thread)
    with de.Engine(configure(*PORTABLE, using(write_peft("a")), "sampling.max_tokens=20")) as engine:
        list(islice(engine.stream("Hi"), 3))
        engine.unload_adapter("a")
    assert set(freed_meanwhile) == {0}


@pytest.mark.thorough
def test_a_held_step_that_was_lost_spoils_no_result(device, configure, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with de.Engine(configure(*PORTABLE, using(write_peft("a")), "sampling.max_tokens=20")) as engine:
        before = engine.generate(["Hi"])
        list(islice(engine.stream("Hi"), 3))
        monkeypatch.setattr(direct_queue.DirectQueue, "_send", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.unload_adapter("a")
        monkeypatch.undo()
        assert engine.generate(["Hi"]) == before


def test_a_kernel_with_more_buffers_than_the_device_binds_is_refused(device, configure, monkeypatch):
    monkeypatch.setitem(device.handle.limits, "max-storage-buffers-per-shader-stage", 2)
    with pytest.raises(de.ConfigError, match=r"binds \d buffers, but the device allows 2"):
        de.Engine(configure(*PORTABLE))
