"""The files in conf/families, each merged with the one that it extends, and the formulas in them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml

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
        if isinstance(entries, list):
            family[section] = family[section] + entries
        else:
            family[section] = (
                _merged(family[section], entries) if section == "architecture" else family[section] | entries
            )
    return family


def _merged(inherited: Any, own: Any) -> Any:
    if not (isinstance(inherited, dict) and isinstance(own, dict)):
        return own
    return inherited | {key: _merged(inherited.get(key), node) for key, node in own.items()}


def evaluate(node: Any, scope: Mapping[str, Any]) -> Any:
    """The tree with each text that begins with `=` replaced by the value of that Jinja expression."""
    if isinstance(node, dict):
        return {key: evaluate(child, scope) for key, child in node.items()}
    if isinstance(node, str) and node.startswith("="):
        value = _formula(node[1:])(scope)
        assert not isinstance(value, jinja2.Undefined), f"{node} names something that the family does not read"
        return value
    return node


@cache
def _formula(source: str) -> Any:
    return _environment().compile_expression(source, undefined_to_none=False)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(undefined=jinja2.StrictUndefined)
