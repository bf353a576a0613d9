"""Adapters at run time: what they compute, and what they must leave alone."""

import json
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.backends.gpu.backend import GpuPlan
from doppler_engine.backends.gpu.wgpu import device as device_module
from tests.support import gguf_files, tiny
from tests.support.adapters import matrices, using, write_peft

PROMPTS = [tiny.token_prompt(length) for length in (3, 21, 40)]
SAMPLED = ("sampling.temperature=0.8", "sampling.stop_token_ids=[]", "sampling.max_tokens=6")


def logprobs(config):
    return np.concatenate([line.logprobs[1:] for line in de.run(config).results])


@pytest.mark.parametrize("backend", ["numpy", "blas", "wgpu"], indirect=True)
def test_adapters_equal_their_updates_merged_into_the_weights(backend, checkpoints, tmp_path):
    def merge(tensors):
        for seed, rank, targets, scale in ((1, 20, ("q_proj", "up_proj", "down_proj"), 0.25), (2, 3, ("_proj",), -1.0)):
            for module, (a, b) in matrices(seed, rank, targets).items():
                tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + scale * b @ a

    def rounded_then_merged(tensors):
        for name, values in tensors.items():
            tensors[name] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        merge(tensors)

    merged = tiny.write_checkpoint(tmp_path / "merged", "F32", edit=rounded_then_merged)
    both = using((write_peft("a", 1, 20, ("q_proj", "up_proj", "down_proj")), 0.125), (write_peft("b", 2, 3), -0.5))
    common = ("kv_cache.dtype=f32", *SAMPLED)
    expected = tiny.generate(tiny.config(merged, *common), PROMPTS)
    found = tiny.generate(tiny.config(checkpoints("plain"), backend, both, *common), PROMPTS)
    assert expected != tiny.generate(tiny.config(checkpoints("plain"), *common), PROMPTS)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=5e-5)


@pytest.mark.parametrize("backend", ["numpy", "blas", "wgpu"], indirect=True)
def test_sequences_with_different_adapters_share_a_batch_and_keep_their_bits(backend, configure):
    first, second = write_peft("a", 1), write_peft("b", 2, 20, ("v_proj", "gate_proj"))
    choices = {(): [], ("a",): [first], ("b",): [second], ("a", "b"): [first, second]}
    alone = {
        names: tiny.generate(configure(backend, *SAMPLED, using(*sources)), PROMPTS)
        for names, sources in choices.items()
    }
    assert len({tuple(results[0].logprobs) for results in alone.values()}) == 4
    records = [
        prompt | {"id": index, "adapters": list(names)} for names in choices for index, prompt in enumerate(PROMPTS)
    ]
    with de.Engine(configure(backend, *SAMPLED, using(first, second))) as engine:
        assert engine.generate(records) == [result for results in alone.values() for result in results]
        assert engine._core.stats.decode_steps == 5


@pytest.mark.parametrize("change", ["speculative=ngram", "scheduler.prefill_chunk=7", "kv_cache=contiguous"])
def test_other_settings_leave_an_adapters_bits_alone(change, configure):
    adapted = (*SAMPLED, using(write_peft("a")))
    repeating = [{"token_ids": [5, 6, 7] * 9}, *PROMPTS]
    assert tiny.generate(configure(*adapted, change), repeating) == tiny.generate(configure(*adapted), repeating)


def test_the_prefix_cache_is_keyed_by_an_adapters_content_and_scale(configure):
    write_peft("a", 1), write_peft("b", 2)
    with de.Engine(configure(*SAMPLED)) as engine:

        def check(source, scale):
            engine.load_adapter(source, scale, name="current")
            assert engine.generate(PROMPTS) == tiny.generate(configure(*SAMPLED, using((source, scale))), PROMPTS)
            return engine._core.stats.cached_prompt_tokens

        assert [check("a", 1), check("b", 1), check("a", 0.5)] == [0, 0, 0]
        shutil.copytree("a", "same")
        write_peft("a", 3)
        assert check("a", 1) == 0
        assert check("same", 1) == 48


def test_attaching_and_detaching_leaves_the_base_and_its_memory_as_they_were(backend, configure):
    write_peft("a")
    with de.Engine(configure(backend, *SAMPLED, "kv_cache.prefix_cache=false")) as engine:
        plan = engine._core.plans[0]
        before = engine.generate(PROMPTS), str(plan), plan.memory
        live = plan._device.live_buffers if isinstance(plan, GpuPlan) else None
        for _ in range(100):
            engine.unload_adapter(engine.load_adapter("a", 1.0))
        engine.load_adapter("a", 1.0)
        assert engine.generate(PROMPTS) != before[0]
        assert plan.memory.weight_bytes > before[2].weight_bytes
        engine.unload_adapter("a")
        assert (engine.generate(PROMPTS), str(plan), plan.memory) == before
        assert live is None or plan._device.live_buffers == live


def test_a_running_sample_keeps_the_adapter_that_it_started_with(backend, configure):
    settings = (backend, "sampling.max_tokens=20", "sampling.logit_bias={}", "sampling.stop_token_ids=[]")
    with de.Engine(configure(*settings, using(write_peft("a", 1)))) as engine:
        [old] = engine.generate(["Hello"])
        stream = engine.stream("Hello")
        start = next(stream)
        engine.load_adapter(write_peft("b", 2, 20), 1.0, name="a")
        [new] = engine.generate(["Hello"])
        assert start + "".join(stream) == old.text != new.text


@pytest.mark.thorough
def test_after_a_failed_upload_the_old_adapter_keeps_serving(adapter, configure, monkeypatch):
    import wgpu

    with de.Engine(configure("backend=wgpu", *SAMPLED, using(write_peft("a", 1)))) as engine:
        before, device = engine.generate(PROMPTS), engine._core.plans[0]._device
        live = device.live_buffers

        def fail(*arguments):
            raise wgpu.GPUOutOfMemoryError("Not enough memory left")

        with monkeypatch.context() as patch, pytest.raises(de.RunError, match="Not enough memory"):  # noqa: PT012
            patch.setattr(device_module.WgpuDevice, "fill", fail)
            engine.load_adapter(write_peft("b", 2), 1.0)
        assert (engine.adapters, engine.generate(PROMPTS), device.live_buffers) == (["a"], before, live)


@pytest.mark.thorough
def test_a_product_with_norm_bias_rope_and_an_adapter_fits_eight_bindings(adapter, checkpoints):
    both = [
        tiny.config(checkpoints("biased_f32"), *SAMPLED, "kv_cache.dtype=f32", each)
        for each in ("backend=wgpu", "backend=numpy")
    ]
    settings = tiny.SETTINGS | tiny.VARIANTS["biased_f32"]
    source = write_peft("a", model=settings)
    results = []
    for config in both:
        with de.Engine(config) as engine:
            engine.load_adapter(source, 1.0)
            results.append(engine.generate(PROMPTS[1:2])[0])
            if isinstance(plan := engine._core.plans[0], GpuPlan):
                assert max(len(each.buffers) for each in chain(*plan._adapted.dispatches.values())) == 8
    assert results[0].logprobs == pytest.approx(results[1].logprobs, abs=5e-5)


def test_a_quantised_base_keeps_the_adapter_apart(checkpoints):
    """An update far below the quantiser's step must still show, in proportion."""
    scoring = (checkpoints("plain"), "model.quantize=q4_k", tiny.write_records(PROMPTS))
    source = write_peft("a")
    base, small, double = (logprobs(tiny.score_config(*scoring, using((source, scale)))) for scale in (0, 1e-3, 2e-3))
    assert np.abs(small - base).max() > 1e-3
    assert double - base == pytest.approx(2 * (small - base), abs=2e-4)


def test_a_sweep_over_adapters_loads_the_base_once_and_replay_names_a_changed_adapter(doppler, experiment, configure):
    write_peft("a", 1), write_peft("b", 2)
    assert doppler("sweep", experiment, using("a"), "adapters.0.source=a,b", "output.dir=s")[0] == 0
    rows = [json.loads(line) for line in Path("s/summary.jsonl").read_text().splitlines()]
    assert [row["weights_reused"] for row in rows] == [False, True]
    for row, source in zip(rows, "ab", strict=True):
        alone = de.run(configure(using(source))).dir / "results.jsonl"
        assert Path("s", str(row["job"]), "results.jsonl").read_bytes() == alone.read_bytes()
    assert doppler("replay", "s")[0] == 0
    write_peft("b", 3)
    status, out, _ = doppler("replay", "s")
    assert status == 1
    assert "b/adapter_model.safetensors changed" in out


def test_an_adapters_path_in_a_file_is_relative_to_that_file():
    write_peft("configs/mine")
    Path("configs/one.yaml").write_text("defaults: [base]\nadapters: [{source: mine, scale: 1}]")
    assert de.load_config("configs/one.yaml").adapters[0].source == str(Path("configs/mine").resolve())
    assert de.load_config("configs/one.yaml", [using("./other")]).adapters[0].source == str(Path("other").resolve())


def test_an_unknown_name_lists_the_loaded_adapters(configure):
    source = write_peft("french")
    with de.Engine(configure(using(source, (source, 2)))) as engine:
        assert engine.adapters == ["french", "french-2"]
        with pytest.raises(
            de.InputError, match=r"prompt 0: .*'frnch' \(loaded: french, french-2\); did you mean french"
        ):
            engine.generate([{"prompt": "a", "adapters": ["frnch"]}])
        with pytest.raises(de.InputError, match="no adapter 'german'"):
            engine.unload_adapter("german")
        with pytest.raises(de.InputError, match="finite number, not nan"):
            engine.load_adapter(source, float("nan"))


def test_an_adapter_acts_alike_on_a_gguf_file_whose_query_and_key_rows_are_reordered(tmp_path):
    bases = gguf_files.write(tmp_path / "m.gguf"), tiny.write_checkpoint(tmp_path / "m", "F32", **gguf_files.SETTINGS)
    lora = using(write_peft("lora", targets=("q_proj", "k_proj"), model=gguf_files.SETTINGS))
    from_gguf, original = (tiny.generate(tiny.config(base, lora), PROMPTS) for base in bases)
    assert from_gguf == original != tiny.generate(tiny.config(bases[1]), PROMPTS)
