"""YAML's escapes, such as \\n, in the double-quoted texts of an override. Hydra's grammar has none."""

import logging
import re
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

log = logging.getLogger(__name__)

# Fields of prose. In a path or a regular expression, a backslash means something else.
_TEXT_KEY = re.compile(
    r"(.+\.)?((prompts?|stop|choices)\.\d+|system|template|embedding|reasoning\.end|chat_variables\..+"
    r"|task\.(prompt|target|choices|context|text|fewshot\.(answer|separator)))"
)
_SWEPT = ("sweep.grid.", "sweep.paired.")
_ESCAPE = re.compile(r"(\\u[0-9A-Fa-f]{4})+|\\(x[0-9A-Fa-f]{2}|U[0-9A-Fa-f]{8}|[^$])")  # \$ belongs to interpolation


def unescaped(value: Any, key: str, is_in_axis: bool = False) -> Any:
    """A value as Hydra's parser gives it, with each quoted text as a plain one."""
    if isinstance(value, dict):
        return {_plain(name): unescaped(child, f"{key}.{_plain(name)}", is_in_axis) for name, child in value.items()}
    if isinstance(value, list):
        if key.startswith(_SWEPT) and not is_in_axis:  # these are values of the key, not items of it
            return [unescaped(child, key, True) for child in value]
        return [unescaped(child, f"{key}.{index}", is_in_axis) for index, child in enumerate(value)]
    if isinstance(value, QuotedString) and value.quote == Quote.double and _TEXT_KEY.fullmatch(key):
        try:
            return _ESCAPE.sub(_character, value.with_quotes()[1:-1])
        except (yaml.YAMLError, ValueError):
            log.warning("%s has an escape that YAML lacks, so its backslashes are all kept; use single quotes", key)
    return _plain(value)


def _character(escape: re.Match[str]) -> str:
    """JSON writes a character past U+FFFF as two escapes."""
    return str(yaml.safe_load(f'"{escape[0]}"')).encode("utf-16", "surrogatepass").decode("utf-16")


def _plain(value: Any) -> Any:
    return value.text if isinstance(value, QuotedString) else value
