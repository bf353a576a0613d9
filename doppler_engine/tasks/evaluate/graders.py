"""Graders: the bundled ones, and those that installed packages give as entry points."""

import json
import re
import string
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from importlib import metadata
from importlib.util import find_spec
from numbers import Real
from typing import Any

from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.text.patterns import Pattern
from doppler_engine.text.tool_calls import call_of, canonical_calls

GROUP = "doppler_engine.graders"
TOOL_CALLS = "tool_calls"

_ARTICLES = ("a", "an", "the")
_MATH_SECONDS = 5
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after a word or a number is a hyphen or a subtraction, and no sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-\u2212][$€£¥]?)?(?P<top>(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)"
    rf"(?:/(?P<bottom>(?=[0.,]*[1-9])(?:{_DIGITS})))?"
)
_SIGN_OR_POINT = re.compile(r"((?<!\w)-|(?<=\d)[./])(?=\d)")
_MOST_DIGITS = 1000


@dataclass(frozen=True)
class Grader:
    score: Callable[[str, str], float]  # of an answer against one target, from 0 to 1
    canonical: Callable[[str], str | None] = str.strip  # equal for answers that vote together; None for no answer
    check: Callable[[str], object] = str  # refuses a target that it cannot use
    packages: dict[str, str] = field(default_factory=dict)  # their versions go in the receipt


def _comparing(canonical: Callable[[str], str | None], check: Callable[[str], object] = str) -> Grader:
    return Grader(lambda answer, target: canonical(answer) == canonical(target), canonical, check)


def normalized(text: str) -> str:
    """As in SQuAD, but a number keeps its sign and point, and an answer such as `A` or `+` is kept."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    numeric = {mark.start() for mark in _SIGN_OR_POINT.finditer(folded)}
    kept = "".join(each for at, each in enumerate(folded) if at in numeric or not _is_punctuation(each))
    words = kept.split() or folded.split()
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _contains(answer: str, target: str) -> bool:
    """5 is in neither 15 nor 5.5. Chinese, Japanese and Thai put no spaces between words."""
    letter = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
    start = rf"(?:(?!{letter})|(?<!{letter}))(?!(?<=\d[.,])\d)"
    end = rf"(?:(?!{letter})|(?<!{letter}))(?!(?<=\d)[.,]\d)"
    return bool(re.search(start + r"\s+".join(map(re.escape, target.split())) + end, answer))


def _f1(answer: str, target: str) -> float:
    ours, theirs = Counter(normalized(answer).split()), Counter(normalized(target).split())
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _last_number(text: str) -> str | None:
    if not (found := list(_NUMBER.finditer(text))) or len(found[-1][0]) > _MOST_DIGITS:
        return None
    top, bottom = (Fraction(Decimal((found[-1][part] or "1").replace(",", ""))) for part in ("top", "bottom"))
    return str(top / bottom * (-1 if found[-1]["sign"] else 1))


def _check_number(target: str) -> None:
    if len(_NUMBER.findall(target)) != 1 or _last_number(target) is None:
        raise InputError(f"task.grader=number needs one number as the target, not {target!r:.80}")


def _calls(text: str) -> str:
    try:
        calls = json.loads(text)
        return canonical_calls(list(map(call_of, calls if isinstance(calls, list) else [calls])))
    except ValueError as error:
        raise InputError(f"task.grader={TOOL_CALLS} needs a list of calls as the target, but {error}") from error


def _math() -> Grader:
    if not find_spec("math_verify"):
        raise InputError("math needs math-verify; run: pip install 'doppler-engine[math]'")

    def timeout() -> int | None:
        """math-verify keeps time with a signal, which only the main thread can take."""
        return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None

    @lru_cache(maxsize=16)
    def parsed(text: str) -> Any:
        from math_verify import parse

        # It reads LaTeX only between delimiters, and a target or an extracted answer has none.
        is_bare = not re.search(r"\$|\\boxed|\\[\[(]|(?<![\\a-zA-Z])[a-zA-Z]{3,}", text)
        return (parse(f"${text}$", parsing_timeout=timeout()) if is_bare else None) or parse(
            text, parsing_timeout=timeout()
        )

    def score(answer: str, target: str) -> bool:
        from math_verify import verify

        return bool(verify(parsed(target), parsed(answer), timeout_seconds=timeout()))

    def check(target: str) -> None:
        if not parsed(target):
            raise InputError(f"task.grader=math cannot read the target {target!r:.80}")

    versions = {name: metadata.version(name) for name in ("math-verify", "latex2sympy2_extended", "sympy")}
    return Grader(score, lambda text: str(found[0]) if (found := parsed(text)) else None, check, versions)


_BUNDLED: dict[str, Callable[[], Grader]] = {
    "exact": lambda: _comparing(str.strip),
    "normalized": lambda: _comparing(normalized),
    "contains": lambda: Grader(_contains),
    "regex": lambda: Grader(lambda answer, target: Pattern(target).is_found_in(answer), check=Pattern),
    "number": lambda: _comparing(_last_number, _check_number),
    "f1": lambda: Grader(_f1, normalized),
    "math": _math,
    TOOL_CALLS: lambda: _comparing(_calls, _calls),
}


@cache
def grader_named(name: str) -> Grader:
    if name in _BUNDLED:
        return _BUNDLED[name]()
    installed = metadata.entry_points(group=GROUP)
    if not (entries := [entry for entry in installed if entry.name == name]):
        known = [*_BUNDLED, *sorted(installed.names)]
        cure = did_you_mean(name, known) or "; install its package"
        raise InputError(f"there is no grader {name!r} (known: {', '.join(known)}){cure}")
    if len(entries) > 1:
        places = " and by ".join(entry.value for entry in entries)
        raise InputError(f"the grader {name} is registered by {places}; uninstall one")
    return _installed(entries[0])


def _installed(entry: metadata.EntryPoint) -> Grader:
    """Another package's code can fail in any way."""
    try:
        function = entry.load()
    except Exception as error:
        raise InputError(f"cannot load the grader {entry.name} from {entry.value}: {error!r}") from error

    def score(answer: str, target: str) -> float:
        try:
            found = function(answer, target)
        except Exception as error:
            raise InputError(f"the grader {entry.name} failed: {error!r}") from error
        if not (found in (False, True) or (isinstance(found, Real) and 0 <= float(found) <= 1)):
            raise InputError(f"the grader {entry.name} must return a bool or a number from 0 to 1, not {found!r:.60}")
        return float(found)

    assert entry.dist
    return Grader(score, packages={entry.dist.name: entry.dist.version})
