"""Regular expressions from outside. Python's own engine cannot be stopped, so `regex` runs them."""

import math
import re
from functools import lru_cache
from typing import Any

from doppler_engine import limits
from doppler_engine.errors import InputError


class Pattern:
    """In the syntax of `re`."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled = _compiled(source)

    def is_found_in(self, text: str) -> bool:
        return self._within_time(self._compiled.search, text)

    def matches_all_of(self, text: str) -> bool:
        return self._within_time(self._compiled.fullmatch, text)

    def _within_time(self, match: Any, text: str) -> bool:
        try:
            return bool(match(text, timeout=limits.MAX_REGEX_SECONDS))
        except TimeoutError as error:
            raise InputError(
                f"the regular expression {self._source!r:.80} takes more than {limits.MAX_REGEX_SECONDS:g} s "
                "on one text; write it without a repeat of overlapping choices or repeats"
            ) from error


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    import regex  # slow to import, and few runs need it

    try:
        re.compile(source)
        if _written_out_length(source) > limits.MAX_REGEX_LENGTH:
            raise InputError(
                f"the regular expression {source!r:.80} has more than {limits.MAX_REGEX_LENGTH:,} characters "
                "with its counted repeats written out"
            )
        return regex.compile(source, regex.VERSION0)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise InputError(f"{source!r:.80} is not a regular expression: {error}") from error


def _written_out_length(source: str) -> int:
    """At most. `regex` copies what must repeat, and only a group can hold another repeat."""
    repeats = [(group, max(1, int(count))) for group, count in re.findall(r"([)\s]?)\{([0-9]+)", source)]
    singles = sum(count for group, count in repeats if not group)
    return (len(source) + singles) * math.prod(count for group, count in repeats if group)
