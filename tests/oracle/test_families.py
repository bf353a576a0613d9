"""Every family against values that record_families.py took from Transformers. These need no PyTorch."""

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.models.family import model_types, read_architecture, text_settings
from tests.oracle.record_families import NEW_TOKENS, PROMPT_LENGTHS
from tests.support import tiny
from tests.support.families import DISTINCT, FAMILIES, VARIED, WRAPPED, recorded, write_family
from tests.support.marks import hardware, thorough

PROMPTS = [tiny.token_prompt(length) for length in PROMPT_LENGTHS]
EXACTLY = [f"sampling.max_tokens={NEW_TOKENS}", "sampling.stop_token_ids=[]", "kv_cache.dtype=f32"]


def assert_matches(results, name):
    for result, expected in zip(results, recorded()[name]["samples"], strict=True):
        assert result.token_ids == expected["token_ids"]
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=1e-4)


def test_every_family_has_a_tiny_checkpoint():
    assert {"llama", *(text_settings(settings)["model_type"] for settings in FAMILIES.values())} == set(model_types())


@pytest.mark.parametrize(
    ("name", "kernel_set"),
    [
        *((name, "compiled") for name in DISTINCT),
        *(thorough(name, "numpy", when=name not in VARIED) for name in DISTINCT),
        *((thorough if name == "gpt_oss" else hardware)(name, "subgroup") for name in DISTINCT),
    ],
    indirect=["kernel_set"],
)
def test_logprobs_and_their_bits_in_any_batch_order_and_chunk(name, kernel_set, checkpoints):
    config = tiny.config(
        checkpoints(name), *kernel_set, *EXACTLY, "scheduler.max_batch=4", "scheduler.prefill_chunk=32"
    )
    with de.Engine(config) as engine:
        assert_matches(batch := engine.generate(PROMPTS), name)
        # The last prompt's chunks begin elsewhere when it comes first.
        again = engine.generate(PROMPTS[::-1])[::-1] + [engine.generate([prompt])[0] for prompt in PROMPTS[2:4]]
    assert [result.logprobs for result in again] == [result.logprobs for result in batch + batch[2:4]]


@pytest.mark.parametrize("name", [thorough(name, when=name not in VARIED) for name in DISTINCT])
def test_chunks_of_one_token_and_of_the_whole_prompt_give_the_same_bits(name, checkpoints):
    layouts = (
        ["scheduler.prefill_chunk=1", "kv_cache.page_size=3"],
        ["scheduler.prefill_chunk=256", "kv_cache=contiguous"],
    )
    singly, whole = (tiny.generate(tiny.config(checkpoints(name), *layout, *EXACTLY), PROMPTS) for layout in layouts)
    assert singly == whole
    assert_matches(whole, name)


@pytest.mark.parametrize("name", WRAPPED)
def test_the_text_model_of_a_multimodal_checkpoint(name, checkpoints):
    assert_matches(tiny.generate(tiny.config(checkpoints(name), *EXACTLY), PROMPTS), name)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_config_that_transformers_saves_means_the_same(name):
    terse, saved = (
        read_architecture(text_settings(each), ()) for each in (FAMILIES[name], recorded()[name]["saved_config"])
    )
    assert saved == terse


@pytest.mark.parametrize(
    ("name", "old", "parts"),
    [("mixtral", "block_sparse_moe", ("w1", "w3", "w2")), ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"))],
)
def test_experts_stacked_as_transformers_holds_them_in_memory(name, old, parts, tmp_path):
    def stack(tensors):
        for router in [tensor for tensor in tensors if tensor.endswith(f"{old}.gate.weight")]:
            layer = router.removesuffix(f"{old}.gate.weight")
            tensors[f"{layer}mlp.gate.weight"] = tensors.pop(router)
            count = len(tensors[f"{layer}mlp.gate.weight"])
            gate, up, down = (
                np.stack([tensors.pop(f"{layer}{old}.experts.{n}.{part}.weight") for n in range(count)])
                for part in parts
            )
            tensors[f"{layer}mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            tensors[f"{layer}mlp.experts.down_proj"] = down
        assert not any(".experts.0." in tensor for tensor in tensors)

    assert_matches(
        tiny.generate(tiny.config(write_family(tmp_path / "model", name, edit=stack), *EXACTLY), PROMPTS), name
    )
