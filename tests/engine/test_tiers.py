"""The tiered cache's memory and gate, and the moves of pages to the host and back."""

import json
from dataclasses import replace

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.backends.gpu.wgpu.device import WgpuDevice, open_device
from doppler_engine.errors import MigrationError
from doppler_engine.loading import gating
from tests.support import tiny
from tests.support.families import write_family

TIERED = ["kv_cache=tiered", "kv_cache.tiering.hot_window=4"]
AUTO = [*TIERED, "kv_cache.tiering.gating.mode=auto", "kv_cache.tiering.gating.min_alu_bw_ratio=5"]


def both(format):
    return f"kv_cache.tiering.compression={{keys:{format},values:{format}}}"


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    shape = {"head_dim": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("model"), **shape)


@pytest.mark.thorough
def test_at_8192_tokens_the_cache_is_really_smaller(backend, long_context):
    def cache_bytes(*changes):
        sizes = [
            "kv_cache.max_seq_len=8192",
            "kv_cache.num_pages=512",
            "scheduler.max_batch=1",
            "scheduler.prefill_chunk=16",
        ]
        with de.Engine(tiny.config(long_context, backend, *sizes, *changes)) as engine:
            return engine._core.memory.cache_bytes

    plain = cache_bytes()
    assert plain == 8192 * 2 * 2 * 64 * 2 == cache_bytes(*TIERED, both("none"))
    # With the hot window counted in.
    assert 0.53 < cache_bytes(*TIERED, both("int8")) / plain <= 0.55
    assert 0.28 < cache_bytes(*TIERED, both("int4")) / plain <= 0.30


def test_a_token_reads_compressed_keys_only_from_the_hot_windows_end_on(configure):
    def logprobs(*changes):
        settings = [tiny.write_records([tiny.token_prompt(40)]), *changes]
        return de.run(tiny.score_config(configure().model.source, *settings)).results[0].logprobs[1:]

    gaps = {format: np.abs(np.subtract(logprobs(*TIERED, both(format)), logprobs())) for format in ("int8", "int4")}
    assert gaps["int4"][:4].max() < 1e-5 < 1e-3 < gaps["int4"][4]
    assert 0 < gaps["int8"].mean() < gaps["int4"].mean() / 5


@pytest.mark.parametrize(("ratio", "like"), [(5, "force_on"), (4.9, "force_off")])
def test_the_gate_opens_at_the_minimum(ratio, like, configure):
    gated = de.run(configure(*AUTO, f"kv_cache.tiering.gating.alu_bw_ratio={ratio}"))
    forced = de.run(configure(*AUTO, f"kv_cache.tiering.gating.mode={like}"))
    assert gated.results == forced.results
    assert (gated.results == de.run(configure()).results) == (like == "force_off")
    decisions = json.loads((gated.dir / "receipt.json").read_text())["decisions"]
    assert [made["value"] for made in decisions if made["key"] == "kv_cache.tiering.compression"] == [
        like.removeprefix("force_")
    ]


def test_a_config_edited_in_python_may_give_the_ratio_as_an_integer(configure):
    config = configure(*AUTO)
    tiering = config.kv_cache.tiering
    tiering = replace(tiering, gating=replace(tiering.gating, alu_bw_ratio=6))
    assert tiny.capacity(tiny.resolved(replace(config, kv_cache=replace(config.kv_cache, tiering=tiering)))).compression


def test_a_replay_decides_by_the_saved_ratio(configure, doppler, monkeypatch):
    monkeypatch.setattr(gating, "measure_ratio", lambda config: 7.5)
    run = de.run(configure(*AUTO))
    assert de.load_config(run.dir / "config.yaml").kv_cache.tiering.gating.alu_bw_ratio == 7.5
    monkeypatch.setattr(gating, "measure_ratio", lambda config: 1.0)
    assert doppler("replay", run.dir)[0] == 0


@pytest.mark.thorough
def test_the_ratio_is_measured_on_the_device(backend, configure):
    ratio = tiny.resolved(configure(backend, *AUTO)).config.kv_cache.tiering.gating.alu_bw_ratio
    print("FLOP per byte:", ratio)
    assert 0.01 < ratio < 10_000


def test_auto_without_a_minimum_is_refused(configure):
    with pytest.raises(de.ConfigError, match="min_alu_bw_ratio: mode=auto needs a number"):
        configure(*AUTO[:-1])


@pytest.mark.thorough
@pytest.mark.parametrize("move", ["read_pages", "write_pages"])
def test_after_a_move_fails_half_way_nothing_is_lost_or_leaked(move, wgpu_adapter, configure, monkeypatch):
    import wgpu

    settings = [
        "backend=wgpu",
        "kernels=portable",
        "sampling.stop_token_ids=[]",
        "kv_cache.max_seq_len=32",
        "kv_cache.page_size=2",
    ]
    prompts = [tiny.token_prompt(8, seed) for seed in range(3)]
    calls, original = [], getattr(WgpuDevice, move)

    def fail_in_the_second_layer(device, buffer, *arguments):
        calls.append(buffer)
        if len(calls) == 2:
            with monkeypatch.context() as patch:
                patch.setattr(device.handle.queue, "submit" if move == "read_pages" else "write_buffer", broken)
                return original(device, buffer, *arguments)
        return original(device, buffer, *arguments)

    def broken(*arguments):
        raise wgpu.GPUError("out of memory")

    with de.Engine(configure(*settings, "kv_cache.num_pages=16")) as engine:
        expected = [engine.generate([prompt])[0].logprobs for prompt in prompts]
        device = open_device(wgpu_adapter, frozenset())
        buffers = device.live_buffers
        monkeypatch.setattr(WgpuDevice, move, fail_in_the_second_layer)
        with pytest.raises(MigrationError, match=r"moving a sequence's pages.*out of memory"):
            engine.generate(prompts)
        assert device.live_buffers == buffers
        assert [result.logprobs for result in engine.generate(prompts)] == expected
        assert len(calls) > 3


def test_with_qwen2s_large_key_biases_the_keys_need_more_bits_than_the_values(tmp_path):
    def enlarge(tensors):
        for name in (name for name in tensors if name.endswith("k_proj.bias")):
            tensors[name][5] = 60

    folder, text = write_family(tmp_path / "model", "qwen2", edit=enlarge), tiny.write_records([tiny.token_prompt(60)])
    reference = f"task.reference='{de.run(tiny.score_config(folder, text)).dir}'"

    def divergence(keys, values):
        formats = f"kv_cache.tiering.compression={{keys:{keys},values:{values}}}"
        return de.run(tiny.score_config(folder, text, *TIERED, formats, reference)).metrics["kl_divergence"]

    assert divergence("int4", "none") > 10 * divergence("none", "int4") > 0
