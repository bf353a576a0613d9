"""Interventions and the logit lens against PyTorch hooks on Transformers' models."""

import numpy as np
import pytest

import doppler_engine as de
from tests.oracle.record_families import load_family
from tests.support import tiny
from tests.support.interventions import entry
from tests.support.probes import probe

pytestmark = pytest.mark.oracle

PROMPT = tiny.token_prompt(19)["token_ids"]
_DENSE = {"ffn_in": "mlp in", "ffn_act": "mlp.down_proj in", "ffn_out": "mlp out"}
_ATTENTION = {"v_proj": "self_attn.v_proj out", "attn_out": "self_attn.o_proj in", "o_proj": "self_attn.o_proj out"}
# By family: a layer, its width of head, and for each stage a module of that layer and its side.
PLACES = {
    "qwen3": (0, 16, _ATTENTION | _DENSE),
    "mixtral": (0, 12, _ATTENTION | {"ffn_in": "mlp in", "ffn_out": "mlp out"}),
    "gemma4": (1, 16, {"v_proj": "self_attn.v_proj out", "attn_out": "self_attn.o_proj in"}),
    "deepseek_v3": (0, 6, {"attn_out": "self_attn.o_proj in", "q_proj": "self_attn.q_b_proj out"}),
    "granitemoehybrid": (0, 12, {"attn_out": "mamba.out_proj in"}),
    "qwen3_5": (0, 10, {"attn_out": "linear_attn.out_proj in", "o_proj": "linear_attn.out_proj out"} | _DENSE),
}
_EVERYWHERE = {"attn_input": " in", "attn_normed": "input_layernorm out", "layer_out": " out"}


def edited(x, change, head_width):
    """The definition, on all positions of one sequence."""
    import torch

    rows = {None: slice(None), "prompt": slice(len(PROMPT)), "generated": slice(len(PROMPT), None)}
    positions, dims = change["positions"], change["dims"] or range(x.shape[-1])
    rows = (
        [each % len(PROMPT) if each < 0 else each for each in positions]
        if isinstance(positions, list)
        else rows[positions]
    )
    if isinstance(dims, dict):
        dims = [head * head_width + each for head in dims["heads"] for each in range(head_width)]
    y, where = x.clone(), (0, torch.arange(x.shape[1])[rows][:, None], torch.tensor(list(dims)))
    old, v = x[where], torch.tensor(change["source"])[list(dims)] if "source" in change else None
    y[where] = {
        "zero": lambda: 0 * old,
        "scale": lambda: change["scale"] * old,
        "add": lambda: old + change["scale"] * v,
        "project_out": lambda: old - (old @ v / (v @ v))[:, None] * v,
        "replace": lambda: v.expand_as(old),
    }[change["op"]]()
    return y


def hooked_logprobs(model, module, side, edit, tokens):
    import torch

    def after(_, inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    before = module.register_forward_pre_hook
    hook = (
        before(lambda _, inputs: (edit(inputs[0]), *inputs[1:]))
        if side == "in"
        else module.register_forward_hook(after)
    )
    with hook, torch.no_grad():
        logits = model(torch.tensor([tokens[:-1]])).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]][len(PROMPT) - 1 :].numpy()


@pytest.mark.parametrize("name", PLACES)
def test_each_op_at_each_stage_in_prefill_and_decode(name, backend, checkpoints):
    (layer, head_width, stages), model, largest = PLACES[name], load_family(checkpoints(name), name), 0
    stages = _EVERYWHERE | stages
    with de.Engine(
        tiny.config(
            checkpoints(name), backend, "kv_cache.dtype=f32", "sampling.stop_token_ids=[]", "sampling.max_tokens=5"
        )
    ) as engine:
        [plain] = engine.generate([PROMPT], probes=[probe(stage, layers=[layer]) for stage in stages])
        changes = []
        for stage in stages:
            v = tiny.uniform(5, plain.probes[f"{stage}.{layer}"].shape[1])
            some = {"heads": [1]} if stage in ("attn_out", "v_proj") else [7, 2, 3, 20]
            changes += [
                entry("zero", stage, [layer], dims=some),
                entry("scale", stage, [layer], positions=[0, -1, 21], scale=-1.5),
                entry("add", stage, [layer], positions="generated", source=v, scale=0.7),
                entry("project_out", stage, [layer], source=v),
                entry("project_out", stage, [layer], positions="prompt", dims=some, source=v),
                entry("replace", stage, [layer], positions=[-1, 20], dims=some, source=v),
            ]
        results = engine.generate([{"token_ids": PROMPT, "interventions": [each]} for each in changes])
    for change, result in zip(changes, results, strict=True):
        path, side = stages[change["stage"]].split(" ")
        module = model.model.layers[layer].get_submodule(path)
        expected = hooked_logprobs(
            model, module, side, lambda x, own=change: edited(x, own, head_width), PROMPT + result.token_ids
        )
        np.testing.assert_allclose(result.logprobs, expected, rtol=0, atol=1e-4, err_msg=str(change))
        assert np.abs(np.subtract(result.logprobs, plain.logprobs)).max() > 5e-4, change
        largest = max(largest, np.abs(result.logprobs - expected).max())
    print("largest difference:", largest)


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_the_lens_is_the_last_norm_and_the_head_on_a_layers_output(name, backend, checkpoints):
    import torch

    model, lens = load_family(checkpoints(name), name), probe("layer_out", save={"top_tokens": 3, "token": "a"})
    with de.Engine(tiny.config(checkpoints(name), backend, "kv_cache.dtype=f32", "sampling.max_tokens=1")) as engine:
        [result] = engine.generate([PROMPT], probes=[lens])
    with torch.no_grad():
        hidden = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1][0]
        logits, cap = model.lm_head(model.model.norm(hidden)), getattr(model.config, "final_logit_softcapping", None)
        expected = ((logits / cap).tanh() * cap if cap else logits).log_softmax(-1)
    np.testing.assert_allclose(result.probes["layer_out.0.logprobs"], expected[:, ord("a")], rtol=0, atol=1e-4)
    np.testing.assert_allclose(result.probes["layer_out.0.top_logprobs"], expected.topk(3).values, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(result.probes["layer_out.0.top_token_ids"], expected.topk(3).indices)
