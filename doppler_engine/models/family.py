"""The families of conf/families, whose formulas turn a config.json into a `ModelSpec` and a tensor layout."""

from collections import Counter
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import jinja2

from doppler_engine.artifacts.extending import read_extended
from doppler_engine.artifacts.quantization_config import read_quantization
from doppler_engine.backends.arithmetic import ln
from doppler_engine.bundled import CONF
from doppler_engine.config.schema import find_faults
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.config.yaml_io import UNSET
from doppler_engine.errors import InputError, refuse
from doppler_engine.models.rope import read_rope
from doppler_engine.models.spec import ModelSpec
from doppler_engine.models.weights import Layout, Place

_FOLDER = CONF / "families"
_JINJA = jinja2.Environment(undefined=jinja2.StrictUndefined)
_JINJA.globals["ln"] = ln
Settings = Mapping[str, Any]


def model_types() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.yaml"))


def evaluate(node: Any, scope: Mapping[str, Any]) -> Any:
    """The tree with each text that begins with `=` replaced by the value of that Jinja expression."""
    if isinstance(node, dict):
        if unset := [key for key, child in node.items() if child == UNSET]:
            raise InputError(f"the family's file gives no value for {', '.join(unset)}")
        return {key: evaluate(child, scope) for key, child in node.items()}
    if isinstance(node, str) and node.startswith("="):
        try:
            if isinstance(value := _formula(node[1:])(scope), jinja2.Undefined):
                bool(value)  # raises, with the name
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the family's formula {node} cannot be evaluated: {error}") from error
        return value
    return node


@cache
def _formula(source: str) -> Any:
    return _JINJA.compile_expression(source, undefined_to_none=False)


def text_settings(config_json: Settings) -> dict[str, Any]:
    """The settings of the text model, which a multimodal checkpoint keeps under `text_config`."""
    nested = config_json.get("text_config")
    if not isinstance(nested, dict):
        return dict(config_json)
    # It is the outer model that has the head.
    tied = {"tie_word_embeddings": True} if config_json.get("tie_word_embeddings") is True else {}
    return {**config_json, **nested, **tied, "text_config": None}


def read_architecture(
    settings: Settings, ignored: Collection[str], rope_factors: str = "short"
) -> tuple[ModelSpec, Layout]:
    if (name := settings.get("model_type")) not in (supported := model_types()):
        raise InputError(
            f"config.json: model_type {name!r} is not supported; the nearest that is: {_nearest(settings)}. "
            f"All that are supported: {', '.join(supported)}"
        )
    family = read_extended(_FOLDER / f"{name}.yaml")
    read_quantization({key: value for key, value in settings.items() if key not in ignored})
    _refuse_unknown(family, settings, ignored)
    values = _values(family, settings)
    model = evaluate(family["architecture"]["model"], values)
    _refuse_layer_types(family, values, model["layers"])
    scopes = [values | {"layer": index} for index in range(model["layers"])]
    layers = [_layer(family, scope, model["context"], ignored, rope_factors) for scope in scopes]
    stretched = (rope["context"] for layer in layers if (rope := layer["mixer"].get("rope")))
    context = min(stretched, default=model["context"])
    # Only LongRoPE's short factors shorten a context.
    long_context = model["context"] if context < model["context"] else None
    spec = from_tree(ModelSpec, model | {"layers": layers, "context": context, "long_context": long_context})
    unused = (evaluate(pattern, scope) for scope in scopes for pattern in family["unused_tensors"])
    places = {
        role: [
            Place(entry) if isinstance(entry, str) else Place(**evaluate(entry, values))
            for entry in (entries if isinstance(entries, list) else [entries])
        ]
        for role, entries in family["tensors"].items()
    }
    return spec, Layout(family["prefixes"], places, list(filter(None, dict.fromkeys(unused))))


def _nearest(settings: Settings) -> str:
    """The family that is most alike, by its name and by the keys that it reads. A rare key counts for more."""
    own_name = str(settings.get("model_type"))[:64].removesuffix("_text")
    families = {name: set(read_extended(_FOLDER / f"{name}.yaml")["settings"]) for name in model_types()}
    readers = Counter(key for keys in families.values() for key in keys if key in settings)

    def likeness(name: str) -> float:
        shared = sum(1 / count for key, count in readers.items() if key in families[name])
        return shared + 2 * SequenceMatcher(None, own_name, name.removesuffix("_text")).ratio()

    return max(families, key=likeness)


def _layer(
    family: Settings, scope: dict[str, Any], context: int, ignored: Collection[str], rope_factors: str
) -> dict[str, Any]:
    blocks = family["architecture"]
    try:
        for name, formula in family["let"].items():
            scope[name] = evaluate(formula, scope)
        kinds = evaluate(blocks["layer"], scope)
        layer = {part: {"name": kind, **evaluate(blocks[kind], scope)} for part, kind in kinds.items()}
    except ZeroDivisionError as error:
        raise InputError("config.json: there are more attention heads than the hidden size has elements") from error
    if (rope := layer["mixer"].pop("rope", None)) and rope.pop("is_used"):
        width = layer["mixer"]["head_dim" if kinds["mixer"] == "attention" else "rope_dim"]
        read = read_rope(**rope, head_dim=width, context=context, ignored=ignored, factors=rope_factors)
        layer["mixer"]["rope"] = to_tree(read)
    return layer


def _values(family: Settings, settings: Settings) -> dict[str, Any]:
    """Each setting that the family reads, checked. An absent one has the value that Transformers would take."""
    values, problems = {}, []
    for key, entry in family["settings"].items():
        if key not in settings and "absent" not in entry:
            problems.append(f"{key} is missing")
            continue
        value = settings.get(key, entry.get("absent"))
        if value is not None or not (entry.get("nullable") or entry.get("absent", "") is None):
            faults = find_faults({entry["kind"]: value}, "setting_kinds.json")
            problems += [f"{key}{path.removeprefix(entry['kind'])} {problem}" for path, problem in faults]
        values[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    if problems:
        raise InputError(f"config.json: {'; '.join(problems)}")
    return values


def _refuse_layer_types(family: Settings, values: Settings, layers: int) -> None:
    if (types := values.get("layer_types")) is None:
        return
    supported = family["settings"]["layer_types"]["of"]
    if unknown := [kind for kind in types if kind not in supported]:
        raise InputError(f"config.json: the layer type {unknown[0]!r} is not supported; supported: {supported}")
    if len(types) != layers:
        raise InputError(f"config.json: layer_types has {len(types)} entries for {layers} layers")


def _refuse_unknown(family: Settings, settings: Settings, ignored: Collection[str]) -> None:
    for path, supported in family["only"].items():
        key, _, inner = path.partition(".")
        value = settings.get(key)
        if inner and isinstance(value, dict):
            value = value.get(inner, "")
        if value is not None and supported is not None and value not in supported:
            raise InputError(f"config.json: {path}={value!r} is not supported; supported: {supported}")
    understood = {*family["settings"], *(path.partition(".")[0] for path in family["only"])}
    if acting := sorted(understood.intersection(ignored)):
        raise refuse("model.ignore_settings", f"{', '.join(acting)} changes the maths and cannot be ignored")
    unknown = [
        key
        for key, value in settings.items()
        if value is not None and value is not False and key not in understood and key not in ignored
        if not any(fnmatchcase(key, pattern) for pattern in family["harmless"])
    ]
    if reasons := [f"{key}: {reason}" for key, reason in family["unreadable"].items() if key in unknown]:
        raise InputError(f"config.json has {'. It also has '.join(reasons)}")
    if unknown:
        raise InputError(
            f"config.json has settings that are not understood and may change the maths: {', '.join(unknown)}. "
            f"If they do not, set model.ignore_settings=[{','.join([*ignored, *unknown])}]"
        )
