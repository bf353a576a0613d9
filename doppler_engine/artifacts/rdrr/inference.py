"""Translating a manifest's `architecture` and `inference` blocks into Transformers' config.json."""

import json
from collections.abc import Mapping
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
_DELTA_SIZES = {
    "linear_num_key_heads": "linearNumKeyHeads",
    "linear_num_value_heads": "linearNumValueHeads",
    "linear_key_head_dim": "linearKeyHeadDim",
    "linear_value_head_dim": "linearValueHeadDim",
    "linear_conv_kernel_dim": "linearConvKernelDim",
}
# Fields that only some families have, with the values that the others allow.
_RARE = {
    "attention.attentionOutputGate": (False, None),
    "attention.outputGateType": (None,),
    "normalization.postAttentionNorm": (True,),
    "ffn.swigluLimit": (None,),
    "rope.partialRotaryFactor": (1, None),
    "rope.mropeInterleaved": (False, None),
    "rope.ropeInterleaved": (False, None),
}
_FAMILIES_WITH = {
    "qwen3_5_text": ("attentionOutputGate", "outputGateType", "partialRotaryFactor", "mropeInterleaved"),
    "lfm2": ("postAttentionNorm",),  # which only says whether a tensor of that name exists
    "gpt_oss": ("swigluLimit",),
    "ernie4_5": ("ropeInterleaved",),
}
Shapes = Mapping[str, tuple[int, ...]]


def transformers_settings(content: Json, shapes: Shapes, path: Path) -> Json:
    """The model's config.json. The schema requires a neutral value in each field that no family supports."""
    if any(name.startswith("blk.") for name in shapes):
        raise InputError(f"{path} keeps GGUF's tensor names, which is not supported; run the GGUF file itself")
    try:
        if faults := find_faults(content, "manifest_model.json"):
            raise InputError("; ".join(f"{key} {problem}" for key, problem in faults))
        if content["architecture"]["numLayers"] > len(shapes):
            raise InputError(f"architecture.numLayers is more than its {len(shapes)} tensors")
        settings = _settings(content, shapes)
        for field, neutral in _RARE.items():
            section, key = field.split(".")
            value, family = content["inference"][section].get(key), settings["model_type"]
            if value not in neutral and key not in _FAMILIES_WITH.get(family, ()):
                raise InputError(f"it is {family} in all else, which has no inference.{field}={json.dumps(value)}")
        return settings
    except InputError as error:
        raise InputError(f"{path} describes a model that is not supported: {error}") from error


def _settings(content: Json, shapes: Shapes) -> Json:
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
    if "linear_attention" in layers:
        return settings | _qwen3_5(content, ropes[FULL], layers)
    if "conv" in layers:
        return {"norm_eps": settings.pop("rms_norm_eps")} | settings | _lfm2(content, ropes[FULL], layers, shapes)
    if block["normalization"]["preFeedforwardNorm"]:
        return settings | windows | _gemma(content, ropes, layers)
    return settings | _llama_like(content, ropes, windows, shapes)


def _hybrid(content: Json, layers: list[str], kind: str, has_gain_offset: bool) -> Json:
    block = content["inference"]
    _require_plain(content, has_gain_offset)
    _require(not block["normalization"]["preFeedforwardNorm"], f"{kind} layers with sandwich norms")
    _require(set(layers) <= {FULL, kind} and not content.get("moeConfig"), f"{kind} layers with windows or experts")
    _require(block["attention"]["queryKeyNorm"], f"{kind} layers without queryKeyNorm")
    return {"layer_types": layers}


def _qwen3_5(content: Json, rope: Json, layers: list[str]) -> Json:
    """`mropeInterleaved` spreads an image's axes over the frequencies. As in Transformers, it leaves text alone."""
    sizes, block = content["architecture"], content["inference"]
    _require(block["attention"].get("attentionOutputGate"), "linear_attention layers without attentionOutputGate")
    if missing := [key for key in _DELTA_SIZES.values() if not sizes.get(key)]:
        raise InputError(f"its linear_attention layers need architecture.{missing[0]}")
    return _hybrid(content, layers, "linear_attention", has_gain_offset=True) | {
        "model_type": "qwen3_5_text",
        "attention_bias": block["attention"]["attentionBias"],
        "rope_parameters": rope | {"partial_rotary_factor": block["rope"].get("partialRotaryFactor") or 1.0},
        **{ours: int(sizes[key]) for ours, key in _DELTA_SIZES.items()},
    }


def _lfm2(content: Json, rope: Json, layers: list[str], shapes: Shapes) -> Json:
    """The manifest has no fields for the convolution, and may state the FFN's width before LFM2 adjusts it."""
    layer = f"model.layers.{layers.index('conv')}"
    _require(not content["inference"]["attention"]["attentionBias"], "conv layers with attentionBias")
    needed = f"{layer}.conv.conv.weight", f"{layer}.feed_forward.w1.weight"
    if missing := [name for name in needed if not shapes.get(name)]:
        raise InputError(f"its conv layers need the tensor {missing[0]}")
    return _hybrid(content, layers, "conv", has_gain_offset=False) | {
        "model_type": "lfm2",
        "rope_parameters": rope,
        "conv_L_cache": shapes[needed[0]][-1],
        "conv_bias": f"{layer}.conv.conv.bias" in shapes,
        "intermediate_size": shapes[needed[1]][0],
        "block_auto_adjust_ff_dim": False,
    }


def _gpt_oss(content: Json, rope: Json, windows: Json) -> Json:
    """The limit clamps the gate and up values, and YaRN's range is not rounded, as in Transformers."""
    block, limit = content["inference"], content["inference"]["ffn"].get("swigluLimit")
    _require(not block["attention"]["queryKeyNorm"], "gpt-oss's experts with queryKeyNorm")
    return windows | {
        "model_type": "gpt_oss",
        "attention_bias": block["attention"]["attentionBias"],
        "sliding_window": windows["sliding_window"] or content["architecture"]["maxSeqLen"],
        "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
        **({"swiglu_limit": limit} if limit else {}),
    }


def _gemma(content: Json, ropes: Json, layers: list[str]) -> Json:
    block = content["inference"]
    attention = block["attention"]
    _require_style(content, is_gemma=True, has_gain_offset=True)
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


def _llama_like(content: Json, ropes: Json, windows: Json, shapes: Shapes) -> Json:
    block, experts = content["inference"], content.get("moeConfig")
    attention, layers = block["attention"], windows["layer_types"]
    _require_plain(content, has_gain_offset=False)
    settings: Json = {"hidden_act": "silu", "rope_parameters": _only_rope(ropes, layers)}
    has_bias, slides = attention["attentionBias"], SLIDING in layers
    qwen_windows = windows | {"use_sliding_window": True} if slides else {}
    if experts:
        settings |= {"num_local_experts": experts["numExperts"], "num_experts_per_tok": experts["numExpertsPerToken"]}
        if experts["expertFormat"] == "gpt-oss":
            return settings | _gpt_oss(content, settings["rope_parameters"], windows)
    if block["rope"].get("ropeInterleaved") and not (experts or slides or attention["queryKeyNorm"]):
        return settings | {"model_type": "ernie4_5", "use_bias": has_bias}
    if not experts and attention["queryKeyNorm"]:
        return settings | qwen_windows | {"model_type": "qwen3", "attention_bias": has_bias}
    if not experts and has_bias and "model.layers.0.self_attn.o_proj.bias" not in shapes:
        return settings | qwen_windows | {"model_type": "qwen2"}
    if not experts and not slides:
        return settings | {"model_type": "llama", "attention_bias": has_bias}
    is_plain = not has_bias and not attention["queryKeyNorm"] and len(set(layers)) == 1
    _require(is_plain, "this mixture of experts, windows, biases and queryKeyNorm")
    settings["sliding_window"] = attention["slidingWindow"] if slides else None
    return settings | {"model_type": "mixtral" if experts else "mistral"}


def _require_plain(content: Json, has_gain_offset: bool) -> None:
    attention = content["inference"]["attention"]
    _require_style(content, is_gemma=False, has_gain_offset=has_gain_offset)
    caps = attention["attnLogitSoftcapping"], content["inference"]["output"]["finalLogitSoftcapping"]
    _require(caps == (None, None), "softcapping without sandwich norms")
    _require(attention["queryPreAttnScalar"] == content["architecture"]["headDim"], "queryPreAttnScalar != headDim")


def _require_style(content: Json, is_gemma: bool, has_gain_offset: bool) -> None:
    block = content["inference"]
    _require(
        block["normalization"]["rmsNormWeightOffset"] == has_gain_offset, "this rmsNormWeightOffset with these layers"
    )
    marks = {
        "normalization.postFeedforwardNorm": block["normalization"]["postFeedforwardNorm"],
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
    return [FULL if kind == SLIDING and not window else kind for kind in types]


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
