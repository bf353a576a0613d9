"""The GGUF architectures of conf/gguf, and translating a file's metadata into Transformers' config.json.

A missing key gets the default that llama.cpp gives it.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import FULL, SLIDING
from doppler_engine.artifacts.extending import read_extended
from doppler_engine.artifacts.gguf.header import Metadata
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.bundled import CONF
from doppler_engine.errors import InputError

log = logging.getLogger(__name__)

Settings = dict[str, Any]
Tensors = Mapping[str, Tensor]
_ROPE_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = (_ROPE_DIVISORS, *_LONGROPE.values())  # which become settings
_SIGMOID_ROUTER = 2
_EMBEDDING = "token_embd.weight"
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
# Private to this module's rules: constants that say how to read the file, and are no part of config.json.
_WINDOW_PERIOD, _ATTENTION_PERIOD = "_window_period", "_attention_period"
_WIDE_LAYERS, _LOCAL_THETA = "_layers_if_scaled_by_width", "_local_rope_theta"
_MULTIPLIER_UNIT = "_yarn_multiplier_unit"


@dataclass(frozen=True)
class GgufArchitecture:
    """conf/gguf/_common.yaml says what the fields mean."""

    name: str
    only_with: str | None
    constants: dict[str, Any]
    settings: dict[str, str]
    optional_settings: dict[str, str]
    tensor_flags: dict[str, str]
    rules: list[str]
    harmless: list[str]
    stop_tokens: list[str]
    tensors: dict[str, Any]
    layer_prefix: str
    layer_tensors: dict[str, Any]


def find_architecture(metadata: Metadata) -> GgufArchitecture:
    name = metadata.required("general.architecture", str)
    if (purpose := metadata.optional("general.type", str)) not in (None, "model"):
        raise InputError(f"{metadata.origin} is not a language model: its general.type is {purpose!r}")
    fitting = [
        each
        for each in architectures_named(name, metadata.origin)
        if not each.only_with or metadata.raw(f"{name}.{each.only_with}")
    ]
    return max(fitting, key=lambda each: bool(each.only_with))


def architectures_named(name: str, origin: object) -> list[GgufArchitecture]:
    known = [_read(path) for path in sorted((CONF / "gguf").glob("[!_]*.yaml"))]
    if name not in (names := sorted({each.name for each in known})):
        [nearest] = get_close_matches(name[:64], names, n=1, cutoff=0)
        raise InputError(
            f"{origin}: the GGUF architecture {name!r} is not supported; the nearest that is: {nearest}. "
            f"All that are supported: {', '.join(names)}"
        )
    return [each for each in known if each.name == name]


def _read(path: Path) -> GgufArchitecture:
    fields = dict(read_extended(path))
    for name, section in fields.items():
        if isinstance(section, dict):  # a null removes an inherited entry
            fields[name] = {key: each for key, each in section.items() if each is not None}
    return GgufArchitecture(**fields)


def transformers_settings(architecture: GgufArchitecture, metadata: Metadata, tensors: Tensors) -> Settings:
    own = metadata.below(architecture.name)
    if _EMBEDDING not in tensors:
        raise InputError(f"{own.origin} lacks the tensor {_EMBEDDING}")
    if own.count("block_count") > len(tensors):
        raise own.fault("block_count", f"less than its {len(tensors)} tensors")
    settings = architecture.constants | {
        "vocab_size": tensors[_EMBEDDING].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    for key in architecture.settings.values():
        if own.raw(key) is None:
            raise own.fault(key, "given")
    keys = architecture.settings | architecture.optional_settings
    settings |= {ours: value for ours, key in keys.items() if (value := own.raw(key)) is not None}
    settings |= {ours: name in tensors for ours, name in architecture.tensor_flags.items()}
    for rule in architecture.rules:
        _RULES[rule](settings, own, tensors)
    for key in architecture.harmless:
        own.raw(key)
    if own.optional("attention.causal", bool) is False:
        raise own.fault("attention.causal", "true")
    # A family refuses the keys that it does not know, unless model.ignore_settings vouches for them.
    unknown = {key: metadata.raw(key) for key in sorted(own.unread) if metadata.raw(key) != 0}
    return {key: value for key, value in settings.items() if not key.startswith("_")} | unknown


def _head_width(own: Metadata) -> int:
    stated = own.optional_count("attention.key_length")
    return stated or own.count("embedding_length") // own.count("attention.head_count")


def _rope(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    width = settings.get("qk_rope_head_dim") or _head_width(own)
    if "qk_rope_head_dim" not in settings and own.raw("attention.value_length") not in (None, width):
        raise own.fault("attention.value_length", f"that of the keys, {width}")
    rope = dict(settings["rope_parameters"])
    if (theta := own.optional("rope.freq_base", float)) is not None:
        rope["rope_theta"] = theta
    if own.raw("rope.dimension_count") not in (None, width):
        rope["partial_rotary_factor"] = own.count("rope.dimension_count") / max(width, 1)
    kind, factor = own.optional("rope.scaling.type", str), own.optional("rope.scaling.factor", float)
    older_factor = own.optional("rope.scale_linear", float)
    factor = older_factor if factor is None else factor
    if kind not in (None, "none", "linear", "yarn"):
        raise own.fault("rope.scaling.type", "none, linear or yarn")
    scaling: Settings = {"rope_type": kind or "linear", "factor": factor} if factor and kind != "none" else {}
    yarn = {ours: value for ours, key in _YARN.items() if (value := own.raw(f"rope.scaling.{key}")) is not None}
    # The converter writes this both for `attention_factor`, which Transformers applies, and for `attn_factor`.
    amplitude = own.optional(key := "rope.scaling.yarn_attn_factor", float)
    if amplitude and kind == "yarn" and abs(amplitude - 1 - 0.1 * math.log(max(factor or 1, 1))) > 1e-6:
        log.warning("%s: %s=%s is not applied, as in llama.cpp", own.origin, key, amplitude)
    if _ROPE_DIVISORS in tensors:
        if scaling or tensors[_ROPE_DIVISORS].shape != (width // 2,):
            raise InputError(f"{own.origin}: {_ROPE_DIVISORS} needs {width // 2} values, and no other RoPE scaling")
        scaling = {"rope_type": "divisors", "divisors": tensors[_ROPE_DIVISORS].whole().tolist()}
    if kind != "yarn":
        rope.pop("truncate", None)
    settings["rope_parameters"] = {"rope_type": "default"} | rope | scaling | (yarn if kind == "yarn" else {})


def _local_rope(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    usual = settings.get(_LOCAL_THETA) or settings["rope_parameters"]["rope_theta"]
    local = {"rope_type": "default", "rope_theta": own.optional("rope.freq_base_swa", float) or usual}
    settings["rope_parameters"] = {FULL: settings["rope_parameters"], SLIDING: local}


def _longrope(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    settings["sliding_window"] = own.optional("attention.sliding_window", int) or None
    amplitude = own.optional("rope.scaling.attn_factor", float)
    if factors := {key: tensors[name].whole().tolist() for key, name in _LONGROPE.items() if name in tensors}:
        settings["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": amplitude, **factors}


def _rope_layers(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    if own.raw(key := "attention.rope_pattern") is not None:
        settings["no_rope_layers"] = list(map(int, own.items(key, bool, own.count("block_count"))))


def _yarn_multiplier(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    """GGUF keeps mscale_all_dim and not mscale, which is equal to it in the published models."""
    multiplier, rope = own.optional("rope.scaling.yarn_log_multiplier", float), settings["rope_parameters"]
    if multiplier and rope["rope_type"] == "yarn":
        rope["mscale"] = rope["mscale_all_dim"] = round(multiplier / settings[_MULTIPLIER_UNIT], 6)


def _query_growth(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    settings["rope_parameters"]["llama_4_scaling_beta"] = own.required("attention.temperature_scale", float)


def _windows(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    key, layers = "attention.sliding_window_pattern", own.count("block_count")
    if not settings.get("sliding_window"):
        settings.pop("sliding_window", None)
        slides = [False] * layers
    elif isinstance(own.raw(key), list):
        slides = own.items(key, bool, layers)
    else:
        slides = _all_but_each_last(own, key, settings[_WINDOW_PERIOD])
    settings["layer_types"] = [SLIDING if each else FULL for each in slides]


def _all_but_each_last(own: Metadata, period_key: str, usual_period: int) -> list[bool]:
    """For each layer, False if it is the last of its period, and otherwise True."""
    period = own.optional_count(period_key) or usual_period
    return [(block + 1) % period != 0 for block in range(own.count("block_count"))]


def _query_scalar(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    """Gemma's query_pre_attn_scalar, which GGUF omits. It is the head width, except in the deepest models."""
    is_largest = own.count("block_count") == settings[_WIDE_LAYERS]
    width = own.count("embedding_length") // own.count("attention.head_count") if is_largest else _head_width(own)
    settings["query_pre_attn_scalar"] = width


def _convolution_layers(settings: Settings, own: Metadata, tensors: Tensors, kind: str = "conv") -> None:
    heads = own.items(key := "attention.head_count_kv", int, own.count("block_count"))
    if len(set(heads) - {0}) != 1:
        raise own.fault(key, "the same in every layer with attention")
    settings["num_key_value_heads"] = max(heads)
    settings["layer_types"] = [FULL if count else kind for count in heads]


def _mamba_layers(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    _convolution_layers(settings, own, tensors, "mamba")
    settings["position_embedding_type"] = "nope" if own.optional("rope.scaling.finetuned", bool) is False else "rope"
    settings["mamba_expand"] = own.count("ssm.inner_size") // own.count("embedding_length")
    for key, name in (("mamba_conv_bias", "ssm_conv1d"), ("mamba_proj_bias", "ssm_in"), ("attention_bias", "attn_q")):
        settings[key] = any(tensor.endswith(f".{name}.bias") for tensor in tensors)


def _latent_attention(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    if own.raw("expert_gating_func") != _SIGMOID_ROUTER:
        raise InputError(f"{own.origin}: DeepSeek-V2's softmax router is not supported; DeepSeek-V3 and Moonlight are")
    # Newer files give the cache's widths under the plain keys.
    keys, values = (
        own.optional_count(f"attention.{half}_length_mla") or length
        for half in ("key", "value")
        if (length := own.count(f"attention.{half}_length"))
    )
    settings["qk_nope_head_dim"], settings["v_head_dim"] = keys - own.count("rope.dimension_count"), values
    settings["q_lora_rank"], settings["num_hidden_layers"] = own.raw("attention.q_lora_rank") or None, _layers(own)


def _gemma4_layers(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    layers, kinds = own.count("block_count"), settings["layer_types"]

    def by_layer(key: str) -> list[int]:
        return own.items(key, int, layers) if isinstance(own.raw(key), list) else [own.count(key)] * layers

    heads, widths = dict(zip(kinds, by_layer("attention.head_count_kv"), strict=True)), by_layer("feed_forward_length")
    settings["num_key_value_heads"], settings["num_global_key_value_heads"] = heads.get(SLIDING), heads.get(FULL)
    settings["intermediate_size"], settings["use_double_wide_mlp"] = widths[0], widths[-1] != widths[0]
    settings["attention_k_eq_v"] = FULL in kinds and f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors
    settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if own.raw(key) not in (None, settings["head_dim"]):
            raise own.fault(key, f"that of the keys, {settings['head_dim']}")
    # A huge divisor stands for a pair that does not turn.
    if divisors := settings["rope_parameters"].pop("divisors", None):
        turning = divisors.count(1) / len(divisors)
        settings["rope_parameters"] |= {"rope_type": "proportional", "partial_rotary_factor": turning}


def _layers(own: Metadata) -> int:
    """The last blocks may belong to a head that predicts further tokens, which Transformers leaves out too."""
    return own.count("block_count") - max(0, own.optional("nextn_predict_layers", int) or 0)


def _delta_layers(settings: Settings, own: Metadata, tensors: Tensors) -> None:
    blocks = own.count("block_count")
    layers = settings["num_hidden_layers"] = _layers(own)
    recurrent = _all_but_each_last(own, "full_attention_interval", settings[_ATTENTION_PERIOD])
    if own.raw("attention.recurrent_layers") is not None:
        recurrent = own.items("attention.recurrent_layers", bool, blocks)
    settings["layer_types"] = ["linear_attention" if each else FULL for each in recurrent[:layers]]
    settings["linear_value_head_dim"] = own.count("ssm.inner_size") // own.count("ssm.time_step_rank")
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)


_RULES: dict[str, Callable[[Settings, Metadata, Tensors], None]] = {
    "rope": _rope,
    "local_rope": _local_rope,
    "longrope": _longrope,
    "rope_layers": _rope_layers,
    "yarn_multiplier": _yarn_multiplier,
    "query_growth": _query_growth,
    "mamba_layers": _mamba_layers,
    "latent_attention": _latent_attention,
    "gemma4_layers": _gemma4_layers,
    "windows": _windows,
    "query_scalar": _query_scalar,
    "convolution_layers": _convolution_layers,
    "delta_layers": _delta_layers,
}
