"""`key=value` arguments, in Hydra's grammar."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import FloatRange, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from doppler_engine.config.compose import HYDRA_IS_FIXED, SearchPath, groups, unknown_choice
from doppler_engine.config.escapes import unescaped
from doppler_engine.config.interpolate import check_interpolations, escape
from doppler_engine.config.migrate import migrate_override
from doppler_engine.config.tree import Tree, to_tree
from doppler_engine.errors import Fault
from doppler_engine.limits import MAX_JOBS

_DELETE = "\0delete"


@dataclass(frozen=True)
class SweptKey:
    """A key with several values. `values` is None for an interval, which only a search can sample."""

    key: str
    values: list[Any] | None
    expression: str

    def refusal(self) -> Fault:
        return _unreadable(f"{self.key}={self.expression}", "lists several values, which is for `doppler sweep`")


@dataclass
class Overrides:
    chosen: dict[str, str] = field(default_factory=dict)
    values: list[tuple[str, Any]] = field(default_factory=list)
    axes: list[SweptKey] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def add(self, key: str, value: Any, search: SearchPath) -> None:
        if key in groups() and not isinstance(value, dict | list):
            if re.fullmatch(r"[^/\\']+", str(value)) and search.find(f"{key}/{value}"):
                self.chosen[key] = str(value)
            else:
                self.faults.append(unknown_choice(key, str(value), search.choices(key)))
        elif faults := check_interpolations(value, (key,)):
            self.faults += faults
        else:
            self.values.append((key, value))


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse_overrides(arguments: Sequence[str], search: SearchPath, prompts: Sequence[str] = ()) -> Overrides:
    """Any `prompts` become `task.prompts`, literally."""
    parsed = Overrides()
    for argument in arguments:
        try:
            override = _parser().parse_overrides([argument])[0]
            key = override.get_key_element().lstrip("+~")
            if key.startswith(("hydra.", "hydra/")):
                parsed.faults.append(Fault(key, HYDRA_IS_FIXED))
            elif getattr(override.value(), "shuffle", False):
                parsed.faults.append(Fault(key, "shuffle() would give another order each time; leave it out"))
            elif override.is_sweep_override():
                parsed.axes.append(SweptKey(key, _listed(override, key), argument.partition("=")[2]))
            elif override.is_delete():
                parsed.values.append((key, _DELETE))
            else:
                parsed.add(key, _value(override, key), search)
        except (ArithmeticError, HydraException, RecursionError, ValueError):
            parsed.faults.append(_unreadable(argument, "cannot be read as it stands"))
    if prompts:
        if "task.prompts" in (*dict(parsed.values), *(axis.key for axis in parsed.axes)):
            parsed.faults.append(Fault("task.prompts", "is given twice, by --prompt and by task.prompts="))
        parsed.values.append(("task.prompts", [escape(prompt) for prompt in prompts]))
    return parsed


def _value(override: Override, key: str) -> Any:
    """Only the private value still says which quotes a text had."""
    return to_tree(unescaped(override._value, key))


def _listed(override: Override, key: str) -> list[Any] | None:
    if override.is_interval_sweep():
        return None
    if isinstance(span := override.value(), RangeSweep):
        numbers = span.range()
        if isinstance(numbers, FloatRange):
            # In binary, steps of 0.3 miss 0 on their way down from 0.9, and fall short of it on their way up.
            numbers = FloatRange(*(Decimal(f"{number:.15g}") for number in (span.start, span.stop, span.step)))
        return list(islice(numbers, MAX_JOBS + 1))
    spellings = islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [_value(_parser().parse_overrides([f"key={spelling}"])[0], key) for spelling in spellings]


def apply_values(tree: Tree, origins: dict[str, str], values: Sequence[tuple[str, Any]]) -> list[Fault]:
    """Set or delete values. An unknown key is set too: validation then reports it along with the other faults."""
    faults = []
    for key, value in values:
        # The keys of these two mappings have dots of their own.
        path = key.split(".", 2 if key.startswith(("sweep.grid.", "sweep.paired.")) else -1)
        try:
            _apply(tree, origins, path, value)
        except (LookupError, TypeError, ValueError):
            faults.append(Fault(key, "there is no such key"))
        if isinstance(value, dict | list):
            migrate_override(tree, key)
    return faults


def _apply(tree: Tree, origins: dict[str, str], path: list[str], value: Any) -> None:
    *parents, last = path
    node: Any = tree
    for name in parents:
        if isinstance(node, dict) and node.get(name) is None:
            node[name] = {}
        node = node[name if isinstance(node, dict) else int(name)]
    index = last if isinstance(node, dict) else int(last)
    # As in Hydra, a mapping is merged into the one that is there. But two schemas merged would be neither.
    is_merged = value and isinstance(value, dict) and path != ["task", "schema"]
    if value == _DELETE:
        del node[index]
    elif is_merged and isinstance(node, dict) and isinstance(node.get(last), dict):
        for name, child in value.items():
            _apply(tree, origins, [*path, name], child)
    else:
        node[index] = value
        for key in [key for key in origins if f"{key}.".startswith(f"{'.'.join(path)}.")]:
            del origins[key]


def keys_set(key: str, values: list[Any]) -> set[str]:
    """The dotted keys that these values set. A mapping is merged, so it sets the keys inside it."""
    keys = set()
    for value in values:
        if not (value and isinstance(value, dict)):
            keys.add(key)
            continue
        for name, child in value.items():
            keys |= keys_set(f"{key}.{name}", [child])
    return keys


def _unreadable(argument: str, problem: str) -> Fault:
    key, equals, text = argument.partition("=")
    if not equals:
        return Fault(argument, "is not key=value; a config file comes first, and a prompt goes after --prompt")
    if key == "task.prompts" and text.startswith("["):
        return Fault(key, f"{text!r} {problem}; --prompt TEXT takes any text as it is")
    if text.startswith(("[", "{")):
        return Fault(key, f"{text!r} {problem}; put quotes around each text inside it")
    quoted = QuotedString(escape(text), Quote.single if "\\" in text else Quote.double).with_quotes()
    return Fault(key, f"{text!r} {problem}; if it is one text, write {shlex.quote(f'{key}={quoted}')}")
