"""Transformers loads what `doppler convert --format safetensors` writes."""

import numpy as np
import pytest

from tests.oracle import record
from tests.oracle.test_peft import base_model, their_logprobs
from tests.support import adapters, gguf_files, packed, tiny
from tests.support.artifacts import PASSAGE, checkpoint_of, logprobs

pytestmark = pytest.mark.oracle
TOKENS = tiny.token_prompt(70)["token_ids"]


def loaded_whole(folder):
    model, report = record.load_model(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model


def peft_model(source, targets, gain=1.0):
    """It is saved as `lora` too."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=8 * gain, target_modules=targets, init_lora_weights=False)
    (model := get_peft_model(base_model(source), lora)).save_pretrained("lora")
    return model


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("plain", adapters.ALL),
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        ("gpt_neox", ["query_key_value", "dense"]),
        ("qwen3_5", ["q_proj", "in_proj_qkv", "down_proj"]),
        ("gemma3_multimodal", r".*language_model.*_proj"),
    ],
)
def test_a_merged_export_has_pefts_merged_weights_and_our_logprobs(name, targets, checkpoints, doppler):
    theirs, using = peft_model(checkpoints(name), targets).merge_and_unload().state_dict(), adapters.using("./lora")
    for dtype in ("f32", "bf16"):
        assert doppler("convert", checkpoints(name), dtype, using, "--format", "safetensors", "--dtype", dtype)[0] == 0
    exact, rounded = loaded_whole("f32"), loaded_whole("bf16")
    for key, weight in exact.state_dict().items():
        np.testing.assert_allclose(weight, theirs[key], rtol=0, atol=1e-6)
        np.testing.assert_array_equal(rounded.state_dict()[key], weight.bfloat16().float())
    ours = logprobs(checkpoints(name), TOKENS, using)
    np.testing.assert_allclose(their_logprobs(exact, TOKENS).detach(), ours, rtol=0, atol=1e-4)
    np.testing.assert_allclose(their_logprobs(rounded, TOKENS).detach(), logprobs("bf16", TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["gguf", "gptq_act_order", "fp8", "gpt_oss_mxfp4"])
def test_a_quantised_source_is_decoded(kind, checkpoints, tmp_path, doppler):
    if kind in packed.FORMS:
        source = packed.write(tmp_path, kind)[0]
    else:
        source = gguf_files.write(tmp_path / "m.gguf") if kind == "gguf" else checkpoints(kind)
    assert doppler("convert", source, "out", "--format", "safetensors", "--shard-bytes", 100_000)[0] == 0
    theirs = their_logprobs(loaded_whole("out"), TOKENS).detach()
    np.testing.assert_allclose(theirs, logprobs(source, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.hub
def test_smollm2_merged_is_nearer_to_our_logprobs_than_running_it_in_bf16_would_be(doppler):
    from transformers import AutoTokenizer

    source, using = "HuggingFaceTB/SmolLM2-135M-Instruct", adapters.using("./lora")
    model = peft_model(source, adapters.ALL, 0.25)
    assert doppler("convert", source, "out", using, "--format", "safetensors")[0] == 0
    assert {tensor.format for tensor in checkpoint_of("out").tensors.values()} == {"bf16"}
    tokens = AutoTokenizer.from_pretrained("out").encode(PASSAGE)
    ours = np.array(logprobs(source, tokens, using))
    with model.disable_adapter():
        effect = np.abs(their_logprobs(model, tokens).detach().numpy() - ours).mean()
    model = loaded_whole("out")
    error = np.abs(their_logprobs(model, tokens).detach().numpy() - ours).mean()
    in_bf16 = np.abs(their_logprobs(model.bfloat16(), tokens).detach().float().numpy() - ours).mean()
    print(f"mean differences: export {error}, export run in bf16 {in_bf16}, no adapter {effect}")
    assert error < in_bf16 < effect
