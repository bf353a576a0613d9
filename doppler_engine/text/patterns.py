"""Users' regular expressions, with limits on time and size, and matching a text against expected answers."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from doppler_engine import limits
from doppler_engine.errors import InputError

# A count, an escape, a set, or any other character.
_ITEM = re.compile(r"\{(?P<least>[0-9]+)(,[0-9]*)?\}|\\.|\[\^?+\]?+(\\.|[^\]\\])*\]|.", re.DOTALL)
_ESCAPE = re.compile(r"\\([pP]\{[A-Za-z_=]+\})|\\.", re.DOTALL)
# A comment, the flag that allows comments, or a POSIX class.
_HIDES_BRACKETS = re.compile(r"\(\?#|\(\?[a-zA-Z]*x|\[:")


class Pattern:
    """A regular expression in the syntax of `re`. The `regex` package runs it, since `re` has no timeout."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled = _compiled(source)

    def is_found_in(self, text: str) -> bool:
        return bool(self._within_time(self._compiled.search, text))

    def matches_all_of(self, text: str) -> bool:
        return bool(self._within_time(self._compiled.fullmatch, text))

    def captures(self, text: str) -> list[str]:
        """For each match, the first of its groups that holds anything, or all of it if the pattern has no group."""
        found = self._within_time(self._compiled.findall, text)
        return [each if isinstance(each, str) else next(filter(None, each), "") for each in found]

    def replace(self, text: str, replacement: str) -> str:
        # Each match adds the replacement, in which a reference may stand for all of the text.
        matches = len(self._within_time(self._compiled.findall, text))
        if matches * len(replacement) + len(text) * replacement.count("\\") > limits.MAX_TEMPLATE_VALUE:
            raise InputError(f"the replacement makes more than {limits.MAX_TEMPLATE_VALUE:,} characters")
        return str(self._within_time(partial(self._compiled.sub, replacement), text))

    def _within_time(self, match: Any, text: str) -> Any:
        try:
            return match(text, timeout=limits.MAX_REGEX_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"the regular expression {self._source!r:.80} takes more than {limits.MAX_REGEX_SECONDS:g} s "
                "on one text; write it without a repeat of overlapping choices or repeats"
            ) from error


def check_syntax(source: str) -> None:
    """Raises what `re` does. Beyond its syntax, a pattern may have Unicode's properties, such as \\p{L}."""
    re.compile(_ESCAPE.sub(lambda escape: r"\w" if escape[1] else escape[0], source))


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    import regex  # slow to import, and few runs need it

    try:
        check_syntax(source)
        if _written_out_length(source) > limits.MAX_REGEX_LENGTH:
            raise InputError(
                f"the regular expression {source!r:.80} has more than {limits.MAX_REGEX_LENGTH:,} characters "
                "with its counted repeats written out"
            )
        return regex.compile(source, regex.VERSION0)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        raise InputError(f"{source!r:.80} is not a regular expression: {error}") from error


def _written_out_length(source: str) -> int:
    """The length with counted repeats expanded, as `regex` does. `re` has accepted it, so its brackets match."""
    if _HIDES_BRACKETS.search(source):  # then any group may hold all the others
        repeats = [(group, max(1, int(count))) for group, count in re.findall(r"([)\s]?)\{([0-9]+)", source)]
        singles = sum(count for group, count in repeats if not group)
        return (len(source) + singles) * math.prod(count for group, count in repeats if group)
    length, last, openings = 0, 0, []
    for item in _ITEM.finditer(source):
        length += len(item[0]) + last * max(0, int(item["least"] or 0) - 1)
        if item[0] == "(":
            openings.append(length - 1)
        last = length - openings.pop() if item[0] == ")" else len(item[0])
    return length


@dataclass(frozen=True)
class Expected:
    answers: list[str]
    match: Literal["exact", "contains", "regex"]

    def __post_init__(self) -> None:
        for pattern in self.answers if self.match == "regex" else ():
            Pattern(pattern)

    def matches(self, text: str) -> bool:
        if self.match == "exact":
            return any(text.strip() == answer.strip() for answer in self.answers)
        if self.match == "contains":
            return any(answer in text for answer in self.answers)
        return any(Pattern(pattern).is_found_in(text) for pattern in self.answers)
