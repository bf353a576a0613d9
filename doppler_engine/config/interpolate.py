"""`${other.key}` and `${now:FORMAT}` in config values. No other resolver runs: a config is data."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from functools import cache
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser
from omegaconf.grammar_visitor import GrammarVisitor

from doppler_engine.config.tree import KeyPath, Tree, dotted, get_at, leaves, map_texts, set_at
from doppler_engine.config.yaml_io import UNSET, SizeCounter
from doppler_engine.errors import Fault, InputError
from doppler_engine.limits import MAX_CONFIG_LEVELS

_LITERAL_HINT = r"write \${ for a literal ${, or put the text in a prompts file"


def escape(text: str) -> str:
    """The spelling of `text` that interpolation turns back into `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def escaped(node: Any) -> Any:
    return map_texts(node, escape)


def plain_tree(node: Any, level: int = 0) -> Any:
    """A value from Python as it would be read from YAML. A DictConfig is resolved within its own application."""
    if level > MAX_CONFIG_LEVELS:
        raise InputError(f"the config has more than {MAX_CONFIG_LEVELS} levels")
    if isinstance(node, DictConfig | ListConfig):
        return _filled_in(node, OmegaConf.to_container(node))
    if isinstance(node, Mapping):
        return {str(key): plain_tree(child, level + 1) for key, child in node.items()}
    if isinstance(node, list | tuple | range):
        return [plain_tree(child, level + 1) for child in node]
    if hasattr(node, "tolist"):  # NumPy's arrays and numbers
        return plain_tree(node.tolist(), level + 1)
    if isinstance(node, os.PathLike | date):
        return str(node)
    if not isinstance(node, str | int | float | None):
        raise InputError(f"a config holds texts, numbers, lists and mappings, not {node!r:.80}")
    return node


def _filled_in(node: Any, unresolved: Any) -> Any:
    """What the application cannot resolve, such as `${seed}` from the stock config, is left to the loader."""
    values = {}
    for key, raw in unresolved.items() if isinstance(unresolved, dict) else enumerate(unresolved):
        try:
            value = node[key]
            values[str(key)] = plain_tree(value) if OmegaConf.is_config(value) else escaped(plain_tree(value))
        except OmegaConfBaseException:
            values[str(key)] = UNSET if raw == "???" else raw
    return values if isinstance(unresolved, dict) else list(values.values())


def check_interpolations(node: Any, path: tuple[str, ...] = ()) -> list[Fault]:
    faults = []
    for key, text in _interpolated(node, path):
        try:
            refused = [name for name in _resolver_names(grammar_parser.parse(text)) if name != "now"]
        except (GrammarParseError, RecursionError):
            faults.append(Fault(dotted(key), f"{text!r:.80} has a malformed interpolation; {_LITERAL_HINT}"))
            continue
        if refused:
            problem = f"${{{refused[0]}:...}} is not allowed: a config cannot read the environment or call code"
            faults.append(Fault(dotted(key), problem))
    return faults


def interpolate(tree: Tree) -> list[Fault]:
    """Replace interpolations in place. They must have passed `check_interpolations`."""
    resolver = _Resolver(tree)
    values, faults = [], []
    for key, text in _interpolated(tree, ()):
        try:
            values.append((key, resolver.value_at(key)))
        except (OmegaConfBaseException, ValueError) as error:
            faults.append(Fault(dotted(key), f"{text!r:.80}: {str(error).splitlines()[0]}; {_LITERAL_HINT}"))
        except RecursionError:
            faults.append(Fault(dotted(key), f"{text!r:.80} leads back to itself, or through too many other keys"))
            break
    for key, value in values:
        set_at(tree, key, value)
    return faults


class _Resolver:
    """OmegaConf's grammar with lookups of our own. Its lookups have no bound, and know every registered resolver."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._now = datetime.now()
        self._tally = SizeCounter("the config, with its interpolations written out,")
        self._parsed = cache(grammar_parser.parse)

    def value_at(self, key: KeyPath) -> Any:
        node = get_at(self._tree, key)
        if isinstance(node, dict):
            return {name: self.value_at((*key, name)) for name in node}
        if isinstance(node, list):
            return [self.value_at((*key, index)) for index in range(len(node))]
        if isinstance(node, str) and "${" in node:
            visitor = GrammarVisitor(lambda reference, memo: self._referred(reference, key), self._time, None)
            return visitor.visit(self._parsed(node))
        return node

    def _referred(self, reference: str, origin: KeyPath) -> Any:
        """Each leading dot goes up one level from `origin`."""
        ups = len(reference) - len(reference.lstrip("."))
        key = origin[:-ups] if ups else ()
        names = re.findall(r"[^.\[\]]+", reference)
        try:
            # The way may lead through a key that is an interpolation itself.
            while names and isinstance(node := get_at(self._tree, key), dict | list):
                key = (*key, names.pop(0) if isinstance(node, dict) else int(names.pop(0)))
            value = self.value_at(key)
            for name in names:
                value = value[int(name) if isinstance(value, list) else name]
        except (LookupError, TypeError) as error:
            raise ValueError(f"there is no key {reference}") from error
        self._tally.count_tree(value)
        return value

    def _time(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> str:
        if len(args) != 1:
            raise ValueError("`now` takes one format")
        self._tally.count_tree(text := self._now.strftime(str(args[0])))
        return text


def _interpolated(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    return ((key, value) for key, value in leaves(node, path) if isinstance(value, str) and "${" in value)


def _resolver_names(node: Any) -> Iterator[str]:
    if isinstance(node, OmegaConfGrammarParser.ResolverNameContext):
        yield node.getText()
    for child in getattr(node, "children", None) or ():
        yield from _resolver_names(child)
