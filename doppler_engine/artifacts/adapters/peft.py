"""Reading and writing LoRA adapters as PEFT folders."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.adapters.adapter import LowRank, Target, bare_module, paired, refuse_other_rank
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.safetensors import read_arrays
from doppler_engine.config.schema import load_schema, refuse_invalid
from doppler_engine.errors import InputError
from doppler_engine.text.patterns import Pattern

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_WRAPPER = "base_model.model."
_TENSOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# These only select modules or affect training, and the tensors already reflect them.
_HARMLESS = {
    *("auto_mapping", "bias", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "revision", "runtime_config", "task_type"),
}
# Other values of init_lora_weights change the base weights before training starts.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_updates(folder: Folder, settings: dict[str, Any]) -> tuple[dict[Target, LowRank], Path]:
    _refuse_variants(settings)
    if not folder.has(WEIGHTS):
        raise InputError(f"it lacks the file {WEIGHTS}; only safetensors are read, never pickles")
    halves: dict[tuple[str, str], Floats] = {}
    for name, values in read_arrays(path := folder.file(WEIGHTS)).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise InputError(f"its tensor {name} is not a matrix of plain LoRA, and cannot be applied")
        halves[match[1].removeprefix(_WRAPPER), match[2].lower()] = values
    updates: dict[Target, LowRank] = {}
    for module, (a, b) in paired(halves).items():
        if not _is_targeted(module, settings.get("target_modules")):
            raise InputError(f"it has matrices for {module}, which its target_modules leave out")
        rank = _for_module(module, settings.get("rank_pattern"), settings["r"])
        alpha = _for_module(module, settings.get("alpha_pattern"), settings["lora_alpha"])
        refuse_other_rank(module, a, b, rank)
        if bare_module(module) in updates:
            raise InputError(f"it has matrices for {module} under two names")
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        updates[bare_module(module)] = LowRank(module, a, b, scale)
    return updates, path


def _refuse_variants(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"its peft_type is {kind}, and only LORA can be applied")
    refuse_invalid(settings, "peft_config.json", f"{CONFIG}: ")
    understood = _HARMLESS | load_schema("peft_config.json")["properties"].keys()
    if acting := [f"{key}={json.dumps(value)}" for key, value in settings.items() if value and key not in understood]:
        raise InputError(f"its {CONFIG} has {', '.join(acting)}, and only plain LoRA can be applied")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise InputError(
            f"it was trained on base weights that init_lora_weights={start} had changed; save it as plain LoRA in PEFT"
        )


def _matches(pattern: str, module: str) -> bool:
    try:
        return Pattern(pattern).matches_all_of(module)
    except InputError as error:
        raise InputError(f"{CONFIG}: {error}") from error


def _is_targeted(module: str, targets: str | list[str] | None) -> bool:
    if isinstance(targets, list):
        return any(module == target or module.endswith(f".{target}") for target in targets)
    return targets is None or targets == "all-linear" or _matches(targets, module)


def _for_module(module: str, patterns: Mapping[str, Any] | None, common: Any) -> Any:
    """A module's own rank or alpha: that of the first pattern to match the end of its name, from a dot on."""
    return next((value for key, value in (patterns or {}).items() if _matches(rf"(.*\.)?({key})", module)), common)


def _targets(modules: Collection[str]) -> list[str] | str:
    """PEFT's target_modules. Bare names would match a vision tower too, for which we have no matrices."""
    names = sorted({module.rpartition(".")[2] for module in modules})
    is_wrapped = all("language_model." in module for module in modules)
    return rf".*language_model\..*\.({'|'.join(names)})" if is_wrapped else names


def folder_files(
    matrices: Mapping[str, tuple[Floats, Floats]], rank: int, alpha: float, base_model: str, revision: str | None
) -> dict[str, bytes]:
    """The contents of a PEFT folder, by file name. `matrices` has LoRA A and B by their module's full name."""
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(matrices),
        "inference_mode": True,
    }
    tensors = {
        f"{_WRAPPER}{module}.lora_{half}.weight": matrix
        for module, both in matrices.items()
        for half, matrix in zip("AB", both, strict=True)
    }
    return {CONFIG: json.dumps(settings, indent=2).encode() + b"\n", WEIGHTS: save(tensors, {"format": "pt"})}
