"""`${other.key}` and `${now:FORMAT}` in config values. No other resolver runs: a config is data."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser
from omegaconf.grammar_visitor import GrammarVisitor

from doppler_engine.config.tree import KeyPath, Tree, dotted, get_at, leaves, set_at
from doppler_engine.config.yaml_io import SizeCounter
from doppler_engine.errors import Fault

_LITERAL_HINT = r"write \${ for a literal ${, or put the text in a prompts file"


def escape(text: str) -> str:
    """The spelling of `text` that interpolation turns back into `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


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
