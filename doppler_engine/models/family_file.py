"""The files in conf/families, each merged with the one that it extends, and the formulas in them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import UNSET, read_yaml
from doppler_engine.errors import InputError, did_you_mean

_FOLDER = CONF / "families"


def model_types() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.yaml"))


@cache
def read_family(name: str) -> dict[str, Any]:
    own = read_yaml(_FOLDER / f"{name}.yaml")
    if "extends" not in own:
        return own
    family = dict(read_family(own.pop("extends")))
    for section, entries in own.items():
        _refuse_new(section, family, f"{name}.yaml: ")
        if section == "architecture":
            family[section] = _merged(family[section], entries, f"{name}.yaml: architecture.")
        else:
            family[section] = family[section] + entries if isinstance(entries, list) else family[section] | entries
    return family


def _merged(inherited: Any, own: Any, where: str) -> Any:
    """A mapping with a `name` is one of several kinds, each with its own fields, so it is replaced whole."""
    if not (isinstance(inherited, dict) and isinstance(own, dict)) or "name" in inherited:
        return own
    for key in own:
        _refuse_new(key, inherited, where)
    return inherited | {key: _merged(inherited[key], node, f"{where}{key}.") for key, node in own.items()}


def _refuse_new(key: str, known: Mapping[str, Any], where: str) -> None:
    """Nothing would read it, and the model would run without what it asks for."""
    if key not in known:
        raise InputError(f"conf/families/{where}{key} is not in _common.yaml{did_you_mean(key, known)}")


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
        except jinja2.TemplateError as error:
            raise InputError(f"the family's formula {node} cannot be evaluated: {error}") from error
        return value
    return node


@cache
def _formula(source: str) -> Any:
    return _environment().compile_expression(source, undefined_to_none=False)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(undefined=jinja2.StrictUndefined)
