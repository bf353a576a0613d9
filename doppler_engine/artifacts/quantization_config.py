"""config.json's `quantization_config`: how a published checkpoint was quantised, and whether we can read that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from doppler_engine.errors import InputError

# Early compressed-tensors checkpoints have the second.
KEYS = ("quantization_config", "compression_config")
Json = Mapping[str, Any]


@dataclass(frozen=True)
class Quantization:
    method: str
    group_rows: tuple[int, ...] = ()  # the sizes that are stated for what shares a scale
    group_columns: tuple[int, ...] = ()
    has_lowered_zeros: bool = False  # GPTQ's first format stores each zero point less one
    quantizes_activations: bool = False


def read_quantization(config_json: Json) -> Quantization | None:
    """None for a checkpoint that is not quantised. A method or variant that we cannot read is refused by name."""
    nested = config_json.get("text_config")
    scopes = (config_json, nested) if isinstance(nested, dict) else (config_json,)
    key, stated = next(((key, scope[key]) for scope in scopes for key in KEYS if scope.get(key)), ("", None))
    if stated is None:
        return None
    section = _Section(key, stated)
    # Before `quant_method`, there was only bitsandbytes.
    method = (
        "bitsandbytes" if section.get("load_in_4bit") or section.get("load_in_8bit") else section.get("quant_method")
    )
    if method == "mxfp4" and config_json.get("model_type") == "gpt_oss":
        return Quantization(method)
    if not isinstance(method, str) or method not in _READERS:
        raise section.refusal("quant_method", method, f"{', '.join(_READERS)}, and mxfp4 for gpt-oss")
    return _READERS[method](section)


class _Section:
    def __init__(self, path: str, content: object) -> None:
        if content and not isinstance(content, dict):
            raise InputError(f"config.json: {path} must be an object, not {content!r}")
        self._path = path
        self._content: Json = content if isinstance(content, dict) else {}

    def get(self, key: str) -> Any:
        return value.lower() if isinstance(value := self._content.get(key), str) else value

    def below(self, key: str) -> "_Section":
        return _Section(f"{self._path}.{key}", self._content.get(key))

    def children(self) -> list["_Section"]:
        return [self.below(key) for key in self._content]

    def only(self, **supported: tuple[object, ...]) -> None:
        """An absent key has its library's default, which is always supported."""
        for key, values in supported.items():
            if (value := self.get(key)) is not None and value not in values:
                raise self.refusal(key, value, ", ".join(map(repr, values)))

    def sizes(self, key: str, count: int) -> tuple[int, ...]:
        """Empty if the key is absent, or is -1 for a whole row."""
        if (value := self.get(key)) in (None, -1):
            return ()
        sizes = value if isinstance(value, list) else [value]
        if len(sizes) != count or not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(key, value, "a positive size" if count == 1 else f"{count} positive sizes")
        return tuple(sizes)

    def refusal(self, key: str, value: object, supported: str) -> InputError:
        shown = "" if isinstance(value, dict) else f"={value!r}"
        return InputError(
            f"config.json: {self._path}.{key}{shown} is not supported; supported: {supported}. "
            "Use a release in such a form, the unquantised release, or a GGUF file"
        )


def _fp8(section: _Section) -> Quantization:
    section.only(fmt=("e4m3",), expert_dtype=("fp8",))
    block = section.sizes("weight_block_size", 2)
    return Quantization("fp8", block[:1], block[1:], quantizes_activations=True)


def _awq(section: _Section) -> Quantization:
    section.only(bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",), zero_point=(True,))
    if section.get("backend") == "llm-awq":  # which packs otherwise; the other values only choose kernels
        raise section.refusal("backend", "llm-awq", "'autoawq'")
    return Quantization("awq", (), section.sizes("group_size", 1))


def _gptq(section: _Section) -> Quantization:
    formats = ("gptq", "gptq_v2")
    section.only(checkpoint_format=formats, format=formats, is_marlin_format=(False,), pack_dtype=("int32",))
    sizes: list[int] = []
    for part in (section, *section.below("dynamic").children()):
        part.only(bits=(4,))
        sizes += part.sizes("group_size", 1)
    is_second = (section.get("checkpoint_format") or section.get("format")) == "gptq_v2"
    return Quantization("gptq", (), tuple(sizes), has_lowered_zeros=not is_second)


def _compressed_tensors(section: _Section) -> Quantization:
    formats = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
    section.only(format=formats, quantization_status=("compressed", "frozen"), transform_config=({},))
    section.below("sparsity_config").only(format=("dense",))
    rows: list[int] = []
    columns: list[int] = []
    groups = section.below("config_groups").children()
    for group in (group for group in groups if group.get("weights")):
        group.only(format=formats)
        weights = group.below("weights")
        if weights.get("type") == "float":
            weights.only(num_bits=(8,), symmetric=(True,), strategy=("tensor", "channel", "block", "group"))
        else:
            weights.only(num_bits=(4,), strategy=("group", "channel"))
            (group if group.get("format") else section).only(format=("pack-quantized",))
        block = weights.sizes("block_structure", 2)
        rows += block[:1]
        columns += block[1:] + weights.sizes("group_size", 1)
    activations = section.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups)
    return Quantization("compressed-tensors", tuple(rows), tuple(columns), quantizes_activations=bool(activations))


_READERS = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}
