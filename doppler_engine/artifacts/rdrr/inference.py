"""Translating a manifest's `architecture` and `inference` blocks into Transformers' config.json."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import FULL, SLIDING
from doppler_engine.artifacts.rdrr.document import Json
from doppler_engine.config.schema import find_faults
from doppler_engine.errors import InputError

_SIZES = {
    "num_hidden_layers": "numLayers",
    "hidden_size": "hiddenSize",
    "intermediate_size": "intermediateSize",
    "num_attention_heads": "numAttentionHeads",
    "num_key_value_heads": "numKeyValueHeads",
    "head_dim": "headDim",
    "max_position_embeddings": "maxSeqLen",
}


def transformers_settings(content: Json, tensor_names: Collection[str], path: Path) -> Json:
    """The model's config.json. The schema requires a neutral value in each field that no family supports."""
    if any(name.startswith("blk.") for name in tensor_names):
        raise InputError(f"{path} keeps GGUF's tensor names, which is not supported; run the GGUF file itself")
    try:
        if faults := find_faults(content, "manifest_model.json"):
            raise InputError("; ".join(f"{key} {problem}" for key, problem in faults))
        if content["architecture"]["numLayers"] > len(tensor_names):
            raise InputError(f"architecture.numLayers is more than its {len(tensor_names)} tensors")
        return _settings(content, tensor_names)
    except InputError as error:
        raise InputError(f"{path} describes a model that is not supported: {error}") from error


def _settings(content: Json, tensor_names: Collection[str]) -> Json:
    sizes, block = content["architecture"], content["inference"]
    attention, output = block["attention"], block["output"]
    settings = {ours: int(sizes[key]) for ours, key in _SIZES.items()} | {
        # Logits past the embedding's rows are minus infinity, which is the same as their absence.
        "vocab_size": output["embeddingVocabSize"] or sizes["vocabSize"],
        "rms_norm_eps": block["normalization"]["rmsNormEps"],
        "tie_word_embeddings": output["tieWordEmbeddings"],
        "eos_token_id": content.get("eos_token_id"),
    }
    layers = _layer_types(block["layerPattern"], attention["slidingWindow"], int(sizes["numLayers"]))
    ropes = {FULL: _rope(block["rope"], ""), SLIDING: _rope(block["rope"], "Local")}
    if block["layerPattern"]["type"] == "uniform":
        ropes[SLIDING] = ropes[FULL]
    windows = {"sliding_window": attention["slidingWindow"], "layer_types": layers}
    if block["normalization"]["preFeedforwardNorm"]:
        return settings | windows | _gemma(content, ropes, layers)
    return settings | _llama_like(content, ropes, windows, tensor_names)


def _gemma(content: Json, ropes: Json, layers: list[str]) -> Json:
    block = content["inference"]
    attention = block["attention"]
    _require_style(content, is_gemma=True)
    _require(content.get("moeConfig") is None, "moeConfig with sandwich norms")
    return {
        "model_type": "gemma3_text" if attention["queryKeyNorm"] else "gemma2",
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": attention["attentionBias"],
        "query_pre_attn_scalar": attention["queryPreAttnScalar"],
        "attn_logit_softcapping": attention["attnLogitSoftcapping"],
        "final_logit_softcapping": block["output"]["finalLogitSoftcapping"],
        "rope_parameters": ropes if attention["queryKeyNorm"] else _only_rope(ropes, layers),
    }


def _llama_like(content: Json, ropes: Json, windows: Json, tensor_names: Collection[str]) -> Json:
    block, experts = content["inference"], content.get("moeConfig")
    attention, layers = block["attention"], windows["layer_types"]
    _require_style(content, is_gemma=False)
    caps = attention["attnLogitSoftcapping"], block["output"]["finalLogitSoftcapping"]
    _require(caps == (None, None), "softcapping without sandwich norms")
    _require(attention["queryPreAttnScalar"] == content["architecture"]["headDim"], "queryPreAttnScalar != headDim")
    settings: Json = {"hidden_act": "silu", "rope_parameters": _only_rope(ropes, layers)}
    has_bias, slides = attention["attentionBias"], SLIDING in layers
    qwen_windows = windows | {"use_sliding_window": True} if slides else {}
    if not experts and attention["queryKeyNorm"]:
        return settings | qwen_windows | {"model_type": "qwen3", "attention_bias": has_bias}
    if not experts and has_bias and "model.layers.0.self_attn.o_proj.bias" not in tensor_names:
        return settings | qwen_windows | {"model_type": "qwen2"}
    if not experts and not slides:
        return settings | {"model_type": "llama", "attention_bias": has_bias}
    is_plain = not has_bias and not attention["queryKeyNorm"] and len(set(layers)) == 1
    _require(is_plain, "this mixture of experts, windows, biases and queryKeyNorm")
    settings["sliding_window"] = attention["slidingWindow"] if slides else None
    if not experts:
        return settings | {"model_type": "mistral"}
    counts = {"num_local_experts": experts["numExperts"], "num_experts_per_tok": experts["numExpertsPerToken"]}
    return settings | counts | {"model_type": "mixtral"}


def _require_style(content: Json, is_gemma: bool) -> None:
    block = content["inference"]
    marks = {
        "normalization.postFeedforwardNorm": block["normalization"]["postFeedforwardNorm"],
        "normalization.rmsNormWeightOffset": block["normalization"]["rmsNormWeightOffset"],
        "output.scaleEmbeddings": block["output"]["scaleEmbeddings"],
        "ffn.activation": block["ffn"]["activation"] in ("gelu", "geglu"),
    }
    for key, is_set in marks.items():
        _require(is_set == is_gemma, f"this inference.{key} {'with' if is_gemma else 'without'} sandwich norms")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"no family has {what}")


def _layer_types(pattern: Json, window: int | None, count: int) -> list[str]:
    kind = pattern["type"]
    if kind == "custom":
        types: list[str] = pattern["layerTypes"] or []
    elif kind == "uniform":
        types = [SLIDING if window else FULL] * count
    elif kind == "alternating" and pattern["globalPattern"]:
        types = [FULL if layer % 2 == (pattern["globalPattern"] == "odd") else SLIDING for layer in range(count)]
    elif kind == "every_n" and pattern["period"]:
        types = [SLIDING if (layer - (pattern["offset"] or 0)) % pattern["period"] else FULL for layer in range(count)]
    else:
        types = []
    if len(types) != count:
        raise InputError(f"inference.layerPattern does not give the types of {count} layers")
    return types if window else [FULL] * count


def _rope(stated: Json, local: str) -> Json:
    kind, factor = stated[f"rope{local}ScalingType"], stated[f"rope{local}ScalingFactor"]
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": stated[f"rope{local}Theta"] or stated["ropeTheta"]}
    if kind == "yarn":
        yarn = "ropeLocalYarn" if local else "yarn"
        keys = {"beta_fast": "BetaFast", "beta_slow": "BetaSlow", "original_max_position_embeddings": "OriginalMaxPos"}
        return rope | {"rope_type": kind, "factor": factor} | {ours: stated[yarn + key] for ours, key in keys.items()}
    return rope if factor in (None, 1) else rope | {"rope_type": "linear", "factor": factor}


def _only_rope(ropes: Json, layers: list[str]) -> Json:
    rope: Json = ropes[layers[0]]
    _require(all(ropes[kind] == rope for kind in layers), "a RoPE of their own for sliding layers, but Gemma 3")
    return rope
