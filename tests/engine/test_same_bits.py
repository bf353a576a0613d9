"""Whole samples have the same bytes on the CPU and on a GPU, and as prompt tokens and generated ones."""

import hashlib
import json

import pytest

import doppler_engine as de
from tests.engine.test_bit_identity import PROMPTS, SAMPLED, as_bytes
from tests.support import packed, tiny
from tests.support.adapters import using, write_peft
from tests.support.families import FAMILIES
from tests.support.marks import EXACT_IN_SOFTWARE, ON_GPU

pytestmark = pytest.mark.usefixtures("compiler")

DIGESTS = {"yarn": "6e3e7ee14d5f9fb8", "gpt_oss": "3a0f971dc674561d", "qwen3_5": "e666ffc2ea062144"}
FEATURES = {
    "filtered": [
        "sampling.min_p=0.01",
        "sampling.top_k=null",
        "sampling.logit_bias={7:1.5}",
        "sampling.presence_penalty=0.3",
    ],
    "f32_cache": ["kv_cache.dtype=f32"],
    "q8_0": ["model.quantize=q8_0"],
    "q4_k": ["model.quantize=q4_k"],
    "q4_k_m": ["model.quantize=q4_k_m"],
    "compressed": ["kv_cache=tiered", "kv_cache.max_seq_len=256", "kv_cache.tiering.hot_window=16"],
    "speculation": ["speculative=ngram"],
}


def digest_of(folder, *changes):
    results = tiny.generate(tiny.config(folder, "kernels=compiled", *SAMPLED, *changes), PROMPTS)
    drawn = json.dumps([[each.token_ids, each.logprobs] for each in results])
    return hashlib.sha256(drawn.encode()).hexdigest()[:16]


def greedy_and_sampled(config):
    with de.Engine(config) as engine:
        return as_bytes([*engine.generate(PROMPTS), *engine.generate(PROMPTS[::3], temperature=0)])


def assert_same_bytes(adapter, folder, *changes):
    found, expected = (
        greedy_and_sampled(tiny.config(folder, *device, *SAMPLED, *changes))
        for device in (EXACT_IN_SOFTWARE if adapter.is_software else [ON_GPU], ["kernels=compiled"])
    )
    assert found == expected


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*tiny.VARIANTS, *FAMILIES])
def test_a_gpu_gives_the_cpus_bytes_for_each_family(name, checkpoints, adapter):
    assert_same_bytes(adapter, checkpoints(name))


@pytest.mark.thorough
@pytest.mark.parametrize("changes", FEATURES.values(), ids=FEATURES)
def test_a_gpu_gives_the_cpus_bytes_with_each_feature(changes, checkpoints, adapter):
    assert_same_bytes(adapter, checkpoints("plain"), *changes)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["awq", "gptq_act_order", "fp8"])
def test_a_gpu_gives_the_cpus_bytes_for_published_quantisations(form, adapter, tmp_path):
    assert_same_bytes(adapter, packed.write(tmp_path, form)[0])


@pytest.mark.thorough
def test_a_gpu_gives_the_cpus_bytes_with_adapters(checkpoints, adapter, tmp_path):
    adapters = write_peft(tmp_path / "a"), write_peft(tmp_path / "b", seed=1, rank=40)
    assert_same_bytes(adapter, checkpoints("plain"), using(*adapters))


@pytest.mark.parametrize("kernel_set", ["compiled", "numpy", "subgroup"], indirect=True)
def test_scoring_a_sample_gives_its_logprobs_exactly(kernel_set, configure):
    with de.Engine(configure(*kernel_set, *SAMPLED)) as engine:
        samples = engine.generate(PROMPTS, stop_token_ids=[])
        scores = engine.score([each.prompt_token_ids + each.token_ids for each in samples])
    assert [each.logprobs[-12:] for each in scores] == [each.logprobs for each in samples]


@pytest.mark.thorough
def test_a_gpu_gives_the_cpus_bytes_with_outliers_and_values_that_underflow(adapter, tmp_path):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, :2] *= 1e4
        tensors["model.embed_tokens.weight"][:, 2:30] *= 1e-37
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e-36
        tensors["model.layers.1.mlp.up_proj.weight"][::2] *= 1e-36

    assert_same_bytes(adapter, tiny.write_checkpoint(tmp_path / "model", edit=edit), "kv_cache.dtype=f32")


@pytest.mark.parametrize("name", DIGESTS)
def test_the_arithmetic_gives_its_recorded_digests(name, checkpoints):
    """A change here changes every user's results. After a release, it needs a new version of the arithmetic."""
    assert digest_of(checkpoints(name)) == DIGESTS[name]


@pytest.mark.hub
def test_a_gpu_gives_the_cpus_bytes_for_the_stock_model(adapter):
    def sample(*device):
        with de.Engine(de.load_config(None, [*device, "task.chat=false", "sampling.max_tokens=4"])) as engine:
            return as_bytes(engine.generate(["Bees make"], temperature=0.8, top_logprobs=5))

    assert sample(*EXACT_IN_SOFTWARE if adapter.is_software else [ON_GPU]) == sample("backend=numpy")
