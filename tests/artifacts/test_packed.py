"""Checkpoints that were published in FP8, AWQ, GPTQ or compressed-tensors. tests/oracle has their own libraries."""

import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.artifacts import hub, views
from doppler_engine.artifacts.safetensors import read_arrays
from tests.support import adapters, packed, tiny, training
from tests.support.artifacts import check_fully, checkpoint_of, edit_json, logprobs, sample
from tests.support.marks import hardware, thorough

UP = "model.layers.0.mlp.up_proj"
TOKENS = tiny.token_prompt(30)["token_ids"]
MODEL = tiny.SETTINGS | packed.SIZES


@pytest.mark.parametrize("form", packed.FORMS)
def test_matrices_are_decoded_exactly_and_stay_small(form, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder, twin = packed.write(tmp_path, form)
    check_fully(folder)
    checkpoint = checkpoint_of(folder)
    for name, values in load_file(twin / "model.safetensors").items():
        tensor = checkpoint.tensor(name, values.shape)
        np.testing.assert_array_equal(tensor.whole(), values)
        np.testing.assert_array_equal(tensor.widened(3, 21), values[3:21])
    graph = tiny.resolved(tiny.config(folder)).graph(8)
    held = {part.weight.format for part in graph.sites.values()}
    assert held == {"f32" if "small" in form else "fp8" if "fp8" in form else "int4"}
    assert ("decoded to f32" in caplog.text) == ("small" in form)


@pytest.mark.parametrize("form", [thorough("awq"), "fp8"])
def test_a_run_has_the_bits_of_the_decoded_matrices(form, tmp_path, compiler):
    folder, twin = packed.write(tmp_path, form)
    assert sample(folder, "kernels=compiled") == sample(twin, "kernels=compiled")


@pytest.mark.parametrize("kernel_set", ["compiled", *map(hardware, ("portable", "subgroup"))], indirect=True)
def test_act_order_with_an_adapter(kernel_set, tmp_path):
    folder, twin = packed.write(tmp_path, "gptq_act_order")
    adapter = adapters.using(adapters.write_peft("lora", model=MODEL))
    np.testing.assert_allclose(
        logprobs(folder, TOKENS, adapter, *kernel_set), logprobs(twin, TOKENS, adapter), atol=1e-4
    )


@pytest.mark.thorough
def test_projections_of_one_input_may_differ_in_their_order(tmp_path, caplog):
    def reverse(stored):
        stored[f"{UP}.g_idx"] = "I32", stored[f"{UP}.g_idx"][1][::-1]

    caplog.set_level(logging.INFO)
    folder, _ = packed.write(tmp_path, "gptq_act_order", reverse)
    decoded = {f"{UP}.weight": checkpoint_of(folder).tensors[f"{UP}.weight"].whole()}
    tiny.write_safetensors(path := tmp_path / "twin/model.safetensors", load_file(path) | decoded, "F32")
    np.testing.assert_allclose(logprobs(folder, TOKENS), logprobs(path.parent, TOKENS), atol=1e-4)
    assert "in several orders, are decoded to f32" in caplog.text


def test_a_part_of_a_fused_act_order_matrix_stays_small(tmp_path):
    whole = checkpoint_of(packed.write(tmp_path, "gptq_act_order")[0]).tensors[f"{UP}.weight"]
    part = views.runs(whole, 80, 80, 160)
    assert part.compact.format == "int4"
    np.testing.assert_array_equal(part.whole(), whole.whole()[80:])


@pytest.mark.thorough
def test_training_on_act_order_weights_saves_an_adapter_of_the_original(tmp_path):
    start = ["task.lora.source=" + str(adapters.write_peft("lora", rank=3, model=MODEL)), "task.optimizer.eps=1.0"]
    runs = [
        de.run(training.config(each, *start, "task.optimizer.learning_rate=0.5"))
        for each in packed.write(tmp_path, "gptq_act_order")
    ]
    ours, expected, before = (
        read_arrays(folder / "adapter_model.safetensors")
        for folder in (*(run.dir / "adapter" for run in runs), tmp_path / "lora")
    )
    for name in (name for name in before if "lora_A" in name):
        assert training.relative_error(ours[name] - before[name], expected[name] - before[name]) < 0.01


@pytest.mark.parametrize("form", ["gptq_act_order", thorough("fp8")])
def test_conversions_keep_the_values(form, tmp_path, doppler):
    folder, twin = packed.write(tmp_path, form)
    assert (
        doppler("convert", folder, "rdrr")[0] == doppler("convert", folder, "plain", "--format", "safetensors")[0] == 0
    )
    assert doppler("manifest", folder)[0] == doppler("verify", folder)[0] == 0
    assert sample("rdrr") == sample(folder)
    assert sample("plain") == sample(twin)


def test_a_stack_of_experts_in_fp8(tmp_path):
    def add_stack(stored):
        for suffix in ("", "_scale_inv"):
            parts = [stored[f"{module}.weight{suffix}"] for module in modules]
            stored[f"experts.gate_up_proj{suffix}"] = parts[0][0], np.stack([array for _, array in parts])

    modules = UP, UP.replace("up_", "gate_")
    tensors = checkpoint_of(packed.write(tmp_path, "fp8", add_stack)[0]).tensors
    for index, module in enumerate(modules):
        expert = views.entry(tensors["experts.gate_up_proj"], index)
        assert (expert.format, expert.equals(tensors[f"{module}.weight"])) == ("fp8", True)


def test_early_compressed_tensors_with_another_key_and_unpacked_zero_points(tmp_path):
    def unpack(stored):
        words = stored[f"{UP}.weight_zero_point"][1]
        zeros = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15) - 8
        stored[f"{UP}.weight_zero_point"] = "I8", zeros.reshape(160, -1).astype(np.int8)

    folder, twin = packed.write(tmp_path, "compressed_act_order", unpack)
    edit_json(
        folder / "config.json", lambda config: config.update(compression_config=config.pop("quantization_config"))
    )
    check_fully(folder)
    assert checkpoint_of(folder).tensors[f"{UP}.weight"].equals(checkpoint_of(twin).tensors[f"{UP}.weight"])


def part(name, change):
    return lambda stored: stored.update(
        {f"{UP}.{name}": (stored[f"{UP}.{name}"][0], change(stored[f"{UP}.{name}"][1]))}
    )


@pytest.mark.parametrize(
    ("form", "edit", "words"),
    [
        ("awq", lambda stored: stored.pop(f"{UP}.qzeros"), "lacks the tensor .*up_proj.qzeros"),
        ("awq", part("qweight", np.transpose), "qweight, i32 in the shape .* does not fit"),
        ("gptq", part("g_idx", lambda groups: groups + 1), "g_idx names a group outside"),
        ("gptq", part("bias", lambda bias: bias + 1), "does not use: .*up_proj.bias"),
        ("gptq", part("scales", lambda scales: scales * np.inf), "scales that are not finite"),
        ("fp8", part("weight", lambda codes: codes | 127), "values that are not finite"),
        ("fp8", part("weight_scale_inv", lambda scales: np.ones((3, 1), "f4")), "does not fit"),
    ],
)
def test_a_damaged_matrix_is_refused(form, edit, words, tmp_path):
    with pytest.raises(de.InputError, match=words):
        sample(packed.write(tmp_path, form, edit)[0])


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"load_in_4bit": True}, "quant_method='bitsandbytes'"),
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
        ({"quant_method": "mxfp4"}, "quant_method='mxfp4'"),
        (packed.FORMS["awq"] | {"version": "gemv"}, "version='gemv'"),
        (packed.FORMS["gptq"] | {"bits": 3}, "bits=3"),
        (packed.FORMS["gptq"] | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "down_proj.bits=8"),
        (packed.FORMS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (packed.FORMS["fp8"] | {"weight_block_size": [0, 128]}, "weight_block_size="),
        (packed.compressed("int-quantized"), "format='int-quantized'"),
        (packed.compressed("nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (packed.compressed(num_bits=8), "weights.num_bits=8"),
        (packed.compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (packed.compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format='sparse-24-bitmask'"),
    ],
)
def test_another_method_is_refused_before_a_weight_is_fetched(stated, words, tmp_path, monkeypatch):
    tiny.write_small_files(tmp_path / "commit", tiny.SETTINGS | {"quantization_config": stated})
    fetched = []
    monkeypatch.setattr(hub, "fetch", lambda repository, revision, names: fetched.extend(names) or tmp_path / "commit")
    with pytest.raises(de.InputError, match=f"quantization_config.*{words}") as refusal:
        sample("owner/name")
    assert "ignore_settings" not in str(refusal.value)
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched


def test_a_stale_section_can_be_ignored_but_never_misreads_packed_weights(tmp_path):
    folder, twin = packed.write(tmp_path, "awq")
    expected = sample(twin)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(version="gemv"))
    shutil.copy(folder / "config.json", twin)
    assert sample(twin, ignore_settings=("quantization_config",)) == expected
    with pytest.raises(de.InputError, match="version='gemv'"):
        sample(folder, ignore_settings=("quantization_config",))
