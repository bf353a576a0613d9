"""GGUF files from llama.cpp's own converter and quantiser, against the checkpoints that they were made of."""

import functools
import json
import shutil
from copy import deepcopy
from pathlib import Path
from unicodedata import is_normalized

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.artifacts.gguf.checkpoint import GgufVocabulary
from doppler_engine.artifacts.gguf.header import Metadata, read_header
from doppler_engine.artifacts.manifest import role_of
from doppler_engine.artifacts.quantize import encode
from doppler_engine.artifacts.tensor import BLOCKS, widen
from doppler_engine.text import definitions
from doppler_engine.text.older_tokenizers import _piece
from doppler_engine.text.tokenizer import Tokenizer
from tests.oracle import record
from tests.support import llama_cpp, tiny
from tests.support.artifacts import AWKWARD_TEXTS, PASSAGE, checkpoint_of, logprobs, sample, sentencepiece_model

pytestmark = pytest.mark.llama_cpp
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 256}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = _GROUPED | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 32,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_GRANITE4 = _GROUPED | _MULTIPLIERS | {"shared_intermediate_size": 32, "mamba_n_heads": 2, "mamba_d_state": 8}
_GEMMA4 = _GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 3.0,
}
FAMILIES = {
    "llama": _GROUPED | {"attention_bias": True, "rope_scaling": dict(tiny.VARIANTS["llama3"]["rope_scaling"])},
    "ernie4_5": _GROUPED | {"head_dim": 32},
    "mistral": _GROUPED | {"head_dim": 32, "sliding_window": None},
    "mixtral": _GROUPED | _EXPERTS,
    "qwen2": _GROUPED | {"rope_scaling": _YARN, "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 32},
    "qwen3_moe": _GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256},
    "granitemoe": _GROUPED | _EXPERTS | _MULTIPLIERS,
    "gpt_oss": _GROUPED | _EXPERTS | {"head_dim": 32, "sliding_window": 8, "rope_scaling": _YARN | {"truncate": False}},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "qwen3_5_text": _GROUPED | _DELTA | {"num_hidden_layers": 4, "head_dim": 32, "mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": _GROUPED
    | _DELTA
    | {"num_hidden_layers": 4, "head_dim": 32, "mtp_num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "gpt_neox": _SIZES | {"rotary_pct": 0.5},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | {"num_hidden_layers": 4, "sliding_window": 8, "rope_scaling": _YARN},
    "olmoe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2},
    "phi3": _GROUPED
    | {
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 256,
        "max_position_embeddings": 512,
        "sliding_window": 50,
    }
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 8.0]}},
    "smollm3": _GROUPED | {"no_rope_layer_interval": 2},
    "granite": _GROUPED | _MULTIPLIERS,
    "granitemoehybrid": _GRANITE4 | _EXPERTS | {"layer_types": ["mamba", "attention"]},
    "granitemoehybrid dense": _GRANITE4
    | {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    },
    "ministral3": _GROUPED
    | {"head_dim": 32}
    | {
        "rope_parameters": _YARN
        | {"rope_theta": 300.0, "llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8}
    | {"v_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "scoring_func": "sigmoid"}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "num_nextn_predict_layers": 0}
    | {"rope_scaling": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    "gemma4_text": _GEMMA4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 400}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text moe": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
# The converter takes a byte-level tokenizer only if it knows it, and for the others it takes any tokenizer.model.
_BYTE_LEVEL = ("gpt2", "gpt_oss", "lfm2", "qwen3_moe", "qwen3_5", "gpt_neox", "olmo", "granitemoehybrid", "deepseek")
_NOT_EXPORTED = {"llama": "a divisor for each frequency", "deepseek_v3": "kv_b_proj as two matrices"}


def write_family(folder, family, **changes):
    import torch
    from huggingface_hub import hf_hub_download
    from sentencepiece import SentencePieceProcessor
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": 49152 if family.startswith(_BYTE_LEVEL) else 400, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family.split()[0], **deepcopy(FAMILIES[family] | changes), **tokens, pad_token_id=None
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        stored = [each for name, each in model.named_buffers() if name.endswith(("correction_bias", "layer_scalar"))]
        for parameter in (*model.parameters(), *stored):
            parameter += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    if family.startswith(_BYTE_LEVEL):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(SMOLLM2, name), folder / name)
    else:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(add_dummy_prefix="gemma" not in family))
    if family.startswith("gemma4"):
        processor = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        pieces = [_piece(processor, token) for token in range(len(processor))]
        (folder / "tokenizer.json").write_text(definitions.sentencepiece(pieces, False, 1, None), encoding="utf-8")
        names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder


def converted(folder, family):
    """The converter knows some keys only as the published files spell them, and Transformers would respell them."""
    given = shutil.copytree(folder, folder.with_name("given"))
    settings = json.loads((given / "config.json").read_text())
    settings |= {key: value for key, value in FAMILIES[family].items() if key in ("rotary_pct", "layer_types")}
    if family in ("gpt_neox", "qwen3_5_moe_text"):
        del settings["model_type"]
    (given / "config.json").write_text(json.dumps(settings))
    return llama_cpp.convert(given, folder.with_name("f32.gguf"), "f32")


def transformers_logprobs(model, token_ids):
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([token_ids])).logits[0]
    return logits.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]].numpy()


def assert_close(found, expected, tolerance):
    print("largest difference:", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_scores_as_transformers_does_on_the_original(family, tmp_path, doppler):
    folder, tokens = write_family(tmp_path / "model", family), tiny.token_prompt(100)["token_ids"]
    path = converted(folder, family)
    expected = transformers_logprobs(record.load_model(folder), tokens)
    assert_close(logprobs(path, tokens), expected, 1e-4)
    assert sample(path).prompt_token_ids == sample(folder).prompt_token_ids

    status, _, error = doppler("convert", path, "out", "--format", "safetensors")
    if family in _NOT_EXPORTED:
        assert (status, _NOT_EXPORTED[family] in error) == (2, True)
    else:
        assert_close(transformers_logprobs(record.load_model("out"), tokens), expected, 1e-4)

    exact, quantized = checkpoint_of(path), checkpoint_of(q8_0 := llama_cpp.quantize(path, "Q8_0"))
    for name, tensor in exact.tensors.items():
        assert np.linalg.norm(quantized.tensors[name].whole() - tensor.whole()) <= 0.01 * np.linalg.norm(tensor.whole())
    if family != "gpt2":
        matrices = {name for name in quantized.tensors if role_of(name) in ("matmul", "expert")}
        # We transpose the first, and the quantiser leaves the second alone.
        matrices -= {name for name in matrices if "k_b_proj" in name or "per_layer_model_projection" in name}
        assert {quantized.tensors[name].format for name in matrices} == {"q8_0"}
    if family == "gpt_oss":
        for name, tensor in checkpoint_of(llama_cpp.quantize(path, "MXFP4_MOE")).tensors.items():
            assert (tensor.format == "mxfp4") == name.endswith("_blocks")
            values = exact.tensors[name].whole()
            assert np.linalg.norm(tensor.whole() - values) <= 0.15 * np.linalg.norm(values)
    assert doppler("convert", q8_0, "rdrr")[0] == 0
    assert logprobs("rdrr", tokens) == logprobs(q8_0, tokens)


@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "phi-3", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"]
)
def test_real_vocabularies_give_the_ids_that_llama_cpp_records(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(GgufVocabulary(Metadata(read_header(path, "").metadata, path, "")).definition(), name)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    # Qwen's own tokenizers compose accents, as ours do. llama.cpp's record has them left apart.
    cases = {text: ids for text, ids in zip(texts, expected, strict=True) if is_normalized("NFC", text)}
    assert len(cases) > 40
    assert {text: tokenizer.encode(text, add_special_tokens=False) for text in cases} == cases


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("EleutherAI/pythia-160m", "olmo"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
    ],
)
def test_a_splitter_gives_the_ids_of_a_real_tokenizer(source, name):
    from huggingface_hub import hf_hub_download

    real = json.loads(Path(hf_hub_download(source, "tokenizer.json")).read_text())
    vocabulary, merges = real["model"]["vocab"], real["model"]["merges"]
    added = {each["content"]: each["id"] for each in real["added_tokens"]}
    ids = vocabulary | added
    kinds = {False: definitions.PieceKind.NORMAL, True: definitions.PieceKind.USER_DEFINED}
    pieces = [definitions.Piece(text, kinds[text in added], 0) for text in sorted(ids, key=ids.get)]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    ours = Tokenizer(definitions.byte_level(pieces, merges, definitions.splitters()[name], None, None), name)
    theirs = Tokenizer(json.dumps(real), name)
    for text in (*AWKWARD_TEXTS, PASSAGE):
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    (original := checkpoint_of(SMOLLM2)).tensor_names()
    path = llama_cpp.convert(original.folder.path, tmp_path_factory.mktemp("smollm2") / "bf16.gguf", "bf16")
    return functools.cache(lambda kind: llama_cpp.quantize(path, kind))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_smollm2_tokenises_as_the_original_and_scores_as_transformers_does(kind, smollm2):
    path, original = smollm2(kind), record.load_tokenizer(SMOLLM2)
    setup = tiny.resolved(tiny.config(path))
    for text in AWKWARD_TEXTS:
        assert setup.tokenizer.encode(text, add_special_tokens=True) == original.encode(text)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [answer] = tiny.generate(tiny.config(llama_cpp.split(path, 100)), [{"messages": question}])
    assert answer.prompt_token_ids == original.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert "Paris" in answer.text
    assert setup.sampling.stop_token_ids == (original.eos_token_id,)
    tokens = original.encode(PASSAGE)[:256]
    # Transformers reads and decodes the file itself.
    model = record.load_model(path.parent, gguf_file=path.name)
    assert_close(logprobs(path, tokens), transformers_logprobs(model, tokens), 2e-3)


@pytest.mark.parametrize("format", ["q4_k", "q6_k"])
def test_our_error_is_within_5_percent_of_llama_cpps(format, smollm2):
    original, ratios = checkpoint_of(SMOLLM2).tensors, []
    for name, theirs in checkpoint_of(smollm2("Q4_K_M")).tensors.items():
        if theirs.format == format:
            values = original[name].whole()
            errors = widen(encode(values, format), format) - values, theirs.whole() - values
            ratios.append(np.linalg.norm(errors[0]) / np.linalg.norm(errors[1]))
    print(len(ratios), "matrices, ratios from", min(ratios), "to", max(ratios))
    assert max(ratios) < 1.05


def assert_same_mix(source, path):
    ours, theirs = checkpoint_of(source, quantize="q4_k_m"), checkpoint_of(path).tensors
    formats = {name: tensor.format for name, tensor in theirs.items() if tensor.format in BLOCKS}
    assert {name: ours.tensor(name, theirs[name].shape).format for name in formats} == formats
    return set(formats.values())


def test_q4_k_m_is_within_2_percent_of_the_perplexity_of_llama_cpps_file(smollm2):
    assert assert_same_mix(SMOLLM2, smollm2("Q4_K_M")) == {"q4_k", "q5_0", "q6_k", "q8_0"}
    tokens = record.load_tokenizer(SMOLLM2).encode(PASSAGE)
    ours, theirs = (
        np.exp(-np.mean(logprobs(source, tokens, f"model.quantize={setting}")))
        for source, setting in ((SMOLLM2, "q4_k_m"), (smollm2("Q4_K_M"), "null"))
    )
    print(len(tokens), "tokens, perplexities:", ours, theirs)
    assert ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"num_hidden_layers": 9}), ("mixtral", {"num_local_experts": 8})]
)
def test_q4_k_m_mixes_as_llama_cpp_does_where_rows_are_whole_blocks(family, changes, tmp_path):
    folder = write_family(tmp_path / "model", family, hidden_size=256, intermediate_size=256, **changes)
    path = llama_cpp.quantize(llama_cpp.convert(folder, tmp_path / "f32.gguf", "f32"), "Q4_K_M")
    assert assert_same_mix(folder, path) >= {"q4_k", "q6_k"}


def test_the_older_files_of_a_real_tokenizer_give_the_ids_of_its_tokenizer_json():
    from huggingface_hub import hf_hub_download

    *_, vocabulary = (hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json"))
    own, older = (
        tiny.resolved(de.load_config(None, ["backend=numpy", "model=gpt2", f"model.tokenizer={path}"])).tokenizer
        for path in ("null", vocabulary)
    )
    for text in AWKWARD_TEXTS:
        assert older.encode(text, add_special_tokens=True) == own.encode(text, add_special_tokens=True)
