"""The families against Transformers itself, in float32."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from tests.oracle import record
from tests.oracle.record_families import load_family, record_family
from tests.support import tiny
from tests.support.families import FAMILIES, recorded
from tests.support.marks import hardware
from tests.support.probes import probe, probes

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("name", FAMILIES)
def test_the_recorded_values_are_what_transformers_gives(name, tmp_path):
    live, stored = record_family(name, tmp_path), recorded()[name]
    assert live["shapes"] == stored["shapes"]
    for sample, kept in zip(live["samples"], stored["samples"], strict=True):
        assert sample["token_ids"] == kept["token_ids"]
        np.testing.assert_allclose(sample["logprobs"], kept["logprobs"], rtol=0, atol=2e-5)


# For each stage: a module of a layer, and whether the stage is its input or its output.
@pytest.mark.parametrize(
    ("name", "layer", "stages"),
    [
        (
            "gemma2",
            0,
            {
                "attn_input": "input_layernorm in",
                "attn_normed": "input_layernorm out",
                "q_proj": "self_attn.q_proj out",
                "k_proj": "self_attn.k_proj out",
                "v_proj": "self_attn.v_proj out",
                "attn_out": "self_attn.o_proj in",
                "o_proj": "self_attn.o_proj out",
                "post_attn": "pre_feedforward_layernorm in",
                "ffn_normed": "pre_feedforward_layernorm out",
                "ffn_in": "mlp in",
                "ffn_gate": "mlp.gate_proj out",
                "ffn_up": "mlp.up_proj out",
                "ffn_act": "mlp.down_proj in",
                "ffn_out": "mlp out",
            },
        ),
        (
            "qwen3_5",
            2,
            {
                "linear_qkv_proj": "linear_attn.in_proj_qkv out",
                "linear_z_proj": "linear_attn.in_proj_z out",
                "linear_a_proj": "linear_attn.in_proj_a out",
                "linear_b_proj": "linear_attn.in_proj_b out",
                "linear_core_out": "linear_attn.norm in",
                "attn_out": "linear_attn.out_proj in",
            },
        ),
        ("gpt_neox", 1, {"ffn_in": "mlp in", "ffn_act": "mlp.act out", "attn_out": "attention.dense in"}),
        ("olmo2", 1, {"q_proj": "self_attn.q_proj out", "post_attn": "mlp in", "ffn_out": "mlp out"}),
        ("gemma4", 3, {"q_proj": "self_attn.q_proj out", "ffn_out": "mlp out", "layer_out": " out"}),
        (
            "deepseek_v3",
            1,
            {"q_proj": "self_attn.q_b_proj out", "attn_out": "self_attn.o_proj in", "ffn_out": "mlp out"},
        ),
        ("granitemoehybrid", 2, {"linear_core_out": "mamba.norm in", "attn_out": "mamba.out_proj in"}),
        ("lfm2", 2, {"conv_in_proj": "conv.in_proj out", "conv_out": "conv.out_proj in"}),
    ],
)
def test_probes_see_what_hooks_see(name, layer, stages, backend, checkpoints):
    import torch

    prompt, model, hooked = tiny.token_prompt(30), load_family(checkpoints(name), name), {}
    for stage, place in stages.items():
        module, side = place.split(" ")
        model.base_model.layers[layer].get_submodule(module).register_forward_hook(
            lambda _, inputs, output, stage=stage, side=side: hooked.update(
                {stage: inputs[0] if side == "in" else output}
            )
        )
    with torch.no_grad():
        outputs = model(torch.tensor([prompt["token_ids"]]), output_attentions=True)
    wanted = [*(probe(stage, layers=[layer]) for stage in stages), probe("attn_scores")]
    settings = [backend, "kv_cache.dtype=f32", "sampling.max_tokens=1", tiny.write_records([prompt]), probes(*wanted)]
    caught = load_file(de.run(tiny.config(checkpoints(name), *settings)).dir / "probes" / "000000.safetensors")
    for stage in stages:
        np.testing.assert_allclose(
            caught[f"{stage}.{layer}"], hooked[stage].reshape(30, -1), rtol=0, atol=1e-4, err_msg=stage
        )
    scores = [caught[key] for key in sorted(caught) if key.startswith("attn_scores") and "positions" not in key]
    for ours, theirs in zip(scores, (each[0] for each in outputs.attentions if each is not None), strict=True):
        weights = torch.tensor(ours).reshape(30, 30, -1).softmax(1).permute(2, 0, 1)
        np.testing.assert_allclose(weights, theirs, rtol=0, atol=1e-5)


def test_longropes_long_factors_are_those_of_a_long_sequence_in_transformers(checkpoints):
    prompt, folder = tiny.token_prompt(300), checkpoints("phi3")
    expected = record.greedy(load_family(folder, "phi3"), prompt["token_ids"], 3)
    settings = ["kv_cache.dtype=f32", "kv_cache.max_seq_len=512", "sampling.max_tokens=3", "model.rope_factors=long"]
    [result] = tiny.generate(tiny.config(folder, *settings), [prompt])
    assert result.token_ids == expected["token_ids"]
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=1e-4)


def test_expert_counts_are_those_of_transformers_router(backend, checkpoints):
    import torch

    prompt, folder = tiny.token_prompt(100), checkpoints("granitemoe")
    model, chosen = load_family(folder, "granitemoe"), []
    for layer in model.model.layers:
        router = layer.block_sparse_moe.router
        router.register_forward_hook(lambda own, inputs, _: chosen.append((inputs[0] @ own.weight.T).topk(2).indices))
    with torch.no_grad():
        model(torch.tensor([prompt["token_ids"]]))
    run = de.run(
        tiny.config(folder, backend, "kv_cache.dtype=f32", "sampling.max_tokens=1", tiny.write_records([prompt]))
    )
    assert [layer["counts"] for layer in run.metrics["experts"]] == [
        ids.flatten().bincount(minlength=8).tolist() for ids in chosen
    ]


SMALL = "distilbert/distilgpt2"
LARGER = (
    "EleutherAI/pythia-160m",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("source", "backend"),
    [
        *((source, "numpy") for source in (SMALL, *LARGER)),
        (SMALL, "wgpu"),
        *(hardware(source, "wgpu") for source in LARGER),
    ],
    indirect=["backend"],
)
def test_real_weights(source, backend, request):
    import torch

    text = "The three primary colours of light are red, green and"
    count = 3 if backend == "backend=wgpu" and request.getfixturevalue("adapter").is_software else 24
    settings = [
        f"sampling.max_tokens={count}",
        "sampling.stop_token_ids=[]",
        "task.chat=false",
        "scheduler.max_batch=1",
    ]
    cache = ["kv_cache.dtype=f32", "kv_cache.max_seq_len=64", "kv_cache.num_pages=4", "scheduler.prefill_chunk=16"]
    [result] = tiny.generate(de.load_config(None, [f"model.source={source}", backend, *settings, *cache]), [text])
    assert result.prompt_token_ids == record.load_tokenizer(source).encode(text)
    model, tokens = record.load_model(source), torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    with torch.no_grad():
        expected = model(tokens).logits[0, -count:].log_softmax(-1).max(-1)
        model.set_attn_implementation("sdpa")
        other = model(tokens).logits[0, -count:].log_softmax(-1).max(-1)
    # Pythia's logits reach 845, and float32 leaves Transformers' own two kernels 2e-3 apart.
    spread = float((expected.values - other.values).abs().max())
    assert result.token_ids == expected.indices.tolist()
    print(
        "largest difference:", np.abs(result.logprobs - expected.values.numpy()).max(), "between their kernels:", spread
    )
    np.testing.assert_allclose(result.logprobs, expected.values, rtol=0, atol=max(1e-3, spread))
