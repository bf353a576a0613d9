"""`${other.key}` and `${now:FORMAT}` in config values. No other resolver runs: a config is data."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser

from doppler_engine.config.tree import Tree, dotted, get_at, leaves, set_at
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
        except GrammarParseError:
            faults.append(Fault(dotted(key), f"{text!r} has a malformed interpolation; {_LITERAL_HINT}"))
            continue
        if refused:
            problem = f"${{{refused[0]}:...}} is not allowed: a config cannot read the environment or call code"
            faults.append(Fault(dotted(key), problem))
    return faults


def interpolate(tree: Tree) -> list[Fault]:
    """Replace interpolations in place. They must have passed `check_interpolations`."""
    pending = list(_interpolated(tree, ()))
    if not pending:
        return []
    setup_globals()
    source = OmegaConf.create(deepcopy(tree))
    faults = []
    for key, text in pending:
        try:
            value = get_at(source, key)
            set_at(tree, key, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
        except OmegaConfBaseException as error:
            faults.append(Fault(dotted(key), f"{text!r}: {str(error).splitlines()[0]}; {_LITERAL_HINT}"))
    return faults


def _interpolated(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    return ((key, value) for key, value in leaves(node, path) if isinstance(value, str) and "${" in value)


def _resolver_names(node: Any) -> Iterator[str]:
    if isinstance(node, OmegaConfGrammarParser.ResolverNameContext):
        yield node.getText()
    for child in getattr(node, "children", None) or ():
        yield from _resolver_names(child)
