"""A family is a file in conf/families that maps a checkpoint's config.json and tensor names to a spec."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.schema import find_faults
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import InputError, refuse
from doppler_engine.models import rope
from doppler_engine.models.spec import AttentionSpec, GatedFfnSpec, LayerSpec, ModelSpec


@dataclass(frozen=True)
class Family:
    model_types: list[str]
    settings: dict[str, dict[str, Any]]
    only: dict[str, list[Any]]
    harmless: list[str]
    tensors: dict[str, str]
    derived_tensors: list[str]

    def spec(self, settings: Mapping[str, Any], ignored: Collection[str]) -> ModelSpec:
        self._refuse_unknown(settings, ignored)
        values = self._values(settings)
        heads = values["heads"]
        kv_heads = values["kv_heads"] or heads
        head_dim = values["head_dim"] or values["hidden"] // heads
        if heads % kv_heads or head_dim % 2 or not head_dim:
            raise InputError(
                f"config.json: {heads} heads of width {head_dim} cannot share {kv_heads} rotated key heads"
            )
        rotary = rope.read_rope(settings, values["rope_theta"], head_dim, values["context"], ignored)
        layer = LayerSpec(
            AttentionSpec(heads, kv_heads, head_dim, values["attention_bias"], rotary),
            GatedFfnSpec(values["ffn"], values["ffn_bias"]),
        )
        return ModelSpec(
            vocabulary=values["vocabulary"],
            hidden=values["hidden"],
            context=rotary.context,
            norm_eps=float(values["norm_eps"]),
            tied_head=values["tied_head"],
            layers=(layer,) * values["layers"],
        )

    def _values(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: entry["absent"] for name, entry in self.settings.items() if "absent" in entry}
        values |= {name: settings[entry["key"]] for name, entry in self.settings.items() if entry["key"] in settings}
        if faults := find_faults(values, "architecture.json"):
            listed = "; ".join(f"{self.settings[name.partition('.')[0]]['key']} {problem}" for name, problem in faults)
            raise InputError(f"config.json: {listed}")
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in values.items()
        }

    def _refuse_unknown(self, settings: Mapping[str, Any], ignored: Collection[str]) -> None:
        for key, supported in self.only.items():
            if settings.get(key) is not None and settings[key] not in supported:
                raise InputError(f"config.json: {key}={settings[key]!r} is not supported; supported: {supported}")
        understood = {*self.only, *rope.SETTING_KEYS, *(entry["key"] for entry in self.settings.values())}
        if acting := sorted(understood.intersection(ignored)):
            raise refuse("model.ignore_settings", f"{', '.join(acting)} changes the maths and cannot be ignored")
        unknown = [
            key
            for key, value in settings.items()
            if value is not None and value is not False and key not in understood and key not in ignored
            if not any(fnmatchcase(key, pattern) for pattern in self.harmless)
        ]
        if unknown:
            raise InputError(
                f"config.json has settings that are not understood and may change the maths: {', '.join(unknown)}. "
                f"If they do not, set model.ignore_settings=[{','.join([*ignored, *unknown])}]"
            )


def find_family(config_json: Mapping[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The family, and the settings of the text model, which a wrapper keeps under `text_config`."""
    nested = config_json.get("text_config")
    settings = {**config_json, **nested, "text_config": None} if isinstance(nested, dict) else dict(config_json)
    families = [Family(**read_yaml(path)) for path in sorted((CONF / "families").glob("*.yaml"))]
    for family in families:
        if settings.get("model_type") in family.model_types:
            return family, settings
    supported = ", ".join(model_type for family in families for model_type in family.model_types)
    raise InputError(f"config.json: model_type {settings.get('model_type')!r} is not supported; supported: {supported}")
