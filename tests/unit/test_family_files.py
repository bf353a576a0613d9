"""From config.json to a spec: the spellings of published checkpoints, refusals, and slips in a family's file."""

import shutil

import pytest

import doppler_engine as de
from doppler_engine.bundled import CONF
from doppler_engine.models import family as family_module
from doppler_engine.models.family import read_architecture, text_settings
from tests.support import tiny
from tests.support.families import FAMILIES


def spec_of(name, **changes):
    return read_architecture(text_settings(FAMILIES[name] | changes), ())[0]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ernie4_5", {"auto_map": {"AutoConfig": "configuration.Config"}}),
        ("qwen3_5", {"output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}),
        ("mixtral", {"pretraining_tp": 1}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0, "qkv_bias": False}),
        ("mistral", {"temperature": 0.6, "top_k": 50, "length_penalty": 1.0, "return_dict": True, "pruned_heads": {}}),
        ("lfm2", {"model_name": "owner/name", "block_use_xavier_init": True, "use_pos_enc": True}),
    ],
)
def test_published_keys_that_change_nothing(name, changes):
    assert spec_of(name, **changes) == spec_of(name)


def test_yarn_ignores_what_transformers_ignores():
    yarn = tiny.VARIANTS["yarn"]["rope_scaling"]
    published = spec_of("mistral", rope_scaling=yarn | {"attn_factor": 0.878, "extrapolation_factor": 1})
    assert published == spec_of("mistral", rope_scaling=yarn)
    assert published != spec_of("mistral", rope_scaling=yarn | {"attention_factor": 0.878})


@pytest.mark.parametrize(
    ("like", "model_type", "nearest"),
    [
        ("moonlight", "kimi_k2", "deepseek_v3"),
        ("lfm2", "lfm2_moe", "lfm2"),
        ("qwen3_moe", "qwen2_moe", "qwen3_moe"),
        ("granitemoehybrid", "bamba", "granitemoehybrid"),
        ("gpt2", "gpt_bigcode", "gpt2"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_nearest_family(like, model_type, nearest):
    with pytest.raises(de.InputError, match=rf"'{model_type}' is not supported; the nearest that is: {nearest}\."):
        spec_of(like, model_type=model_type)


def test_longrope_refuses_what_its_short_factors_do_not_reach_with_the_cure(checkpoints):
    prompts, settings = [tiny.token_prompt(300)], ["kv_cache.max_seq_len=512", "sampling.max_tokens=1"]
    with pytest.raises(de.InputError, match=r"past 256 tokens this model needs model\.rope_factors=long"):
        tiny.generate(tiny.config(checkpoints("phi3"), *settings), prompts)
    [result] = tiny.generate(tiny.config(checkpoints("phi3"), *settings, "model.rope_factors=long"), prompts)
    assert len(result.token_ids) == 1


def test_gemma3_scaling_keeps_the_base_that_rope_parameters_gives():
    by_layer = {"full_attention": {"rope_type": "default", "rope_theta": 700.0}}
    assert spec_of("gemma3", rope_parameters=by_layer) == spec_of("gemma3", rope_theta=700.0) != spec_of("gemma3")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8.0}}, "rope_parameters.rope_type"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0 is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "not understood.*use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' is not supported"),
        ("lfm2", {"layer_types": ["conv"]}, "1 entries for 3 layers"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid' is not supported"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "3 value heads cannot share 2"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quant_method='fp8' is not supported"),
        ("mixtral", {"num_experts_per_tok": 4}, "cannot choose 4 of 3"),
        ("gpt2", {"n_embd": 1}, "more attention heads than"),
        ("deepseek_v3", {"n_group": 5}, "3 of 12 experts from 2 of 5 equal groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        ("granitemoehybrid", {"mamba_n_groups": 8}, "mamba_n_groups=8 is not supported"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 1.0]}, "time_step_limit=.* is not supported"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0 is not supported"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all' is not supported"),
        ("gemma4", {"num_kv_shared_layers": 3}, "formula =owners - 1 .* cannot be evaluated"),
        ("ministral3", {"rope_parameters": {"rope_theta": 9.0}}, "llama_4_scaling_beta"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1.0]}}, "short_factor must be a list of 4"),
        ("mistral", {"hidden_size": 1e308}, "hidden_size"),
        ("mistral", {"rope_theta": 10**400}, "rope_theta"),
        ("mistral", {"rope_scaling": {"rope_type": "linear", "factor": 1e308}}, "factor must be"),
    ],
)
def test_a_setting_that_we_cannot_follow_is_named(name, changes, words):
    with pytest.raises(de.InputError, match=words):
        spec_of(name, **changes)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (FAMILIES["qwen3"] | {"quantization_config": {"quant_method": "hqq"}}, "the unquantised release"),
        (
            {"model_type": "llava", "text_config": FAMILIES["qwen2"], "vision_config": {}, "image_seq_length": 576},
            "use a text-only release",
        ),
    ],
)
def test_a_cure_that_cannot_work_is_not_advised(settings, words):
    with pytest.raises(de.InputError, match=words) as refusal:
        read_architecture(text_settings(settings), ())
    assert "ignore_settings" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("architecture: {attention: {head_norm: true}}", "attention.head_norm is not in .*did you mean head_norms"),
        ("tensor: {}", "llama.yaml: tensor is not in .*did you mean tensors"),
        ("architecture: {dense: {bias: =use_bias}}", "'use_bias' is undefined"),
        ("architecture: {dense: {width: =1 +}}", r"formula =1 \+ cannot be evaluated"),
        ("architecture: {layer: {ffn: experts}}", "no value for count, chosen, width"),
        ("architecture: {attention: {sinks: true}}", "no place for the tensor role sinks"),
    ],
)
def test_a_slip_in_a_familys_file_is_named(line, words, configure, tmp_path, monkeypatch):
    folder = shutil.copytree(CONF / "families", tmp_path / "families")
    (folder / "llama.yaml").write_text(f"extends: _llama_like\n{line}\n")
    monkeypatch.setattr(family_module, "_FOLDER", folder)
    with pytest.raises(de.InputError, match=words):
        tiny.resolved(configure()).graph(256)
