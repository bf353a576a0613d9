"""Constraints on an output's text. Each gives a grammar, and validates finished text without that grammar."""

import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from doppler_engine.errors import InputError
from doppler_engine.text.patterns import Pattern

_SPACE = r"[ \t\n\r\f\v]"


class InvalidOutputError(Exception):
    """Finished text does not have its form."""


class Form(ABC):
    """A constraint. Its constructor refuses what cannot be enforced. `lark` is its grammar, in llguidance's dialect."""

    lark: str
    breadth = 0  # how many alternatives its parser may have to keep open, beyond the usual
    json_whitespace = 0  # the most white space in a row between the parts of any JSON in it

    @abstractmethod
    def value_of(self, text: str) -> Any:
        """The value that `text` parses to. Raises InvalidOutputError if it does not fit."""


class RegexForm(Form):
    def __init__(self, pattern: str, max_whitespace: int) -> None:
        try:
            with warnings.catch_warnings(action="error"):  # Python warns of sets that llguidance reads otherwise
                re.compile(pattern, re.ASCII)
        except (re.error, OverflowError, ValueError, Warning) as error:
            raise InputError(f"is not a regular expression in Python's syntax: {error}") from error
        self._pattern = Pattern(f"(?a){pattern}")
        wanted = regex_to_lark(pattern, use_ascii="dws")
        if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(pattern)):
            raise InputError(f"cannot be enforced: {gist(problem)}")
        self.lark = f"start: TEXT\nTEXT: /{wanted}/ & ~/(?s:.*){_long_space(max_whitespace)}(?s:.*)/"

    def value_of(self, text: str) -> str:
        try:
            matches = self._pattern.matches_all_of(text)
        except InputError as error:
            raise InvalidOutputError(f"cannot be checked: {error}") from error
        if not matches:
            raise InvalidOutputError("does not match the regular expression")
        return text


class ChoiceForm(Form):
    def __init__(self, choices: Sequence[str], max_whitespace: int) -> None:
        for choice in choices:
            if re.search(_long_space(max_whitespace), choice):
                raise InputError(f"{choice!r} has more white space in a row than task.max_whitespace={max_whitespace}")
        self._choices = frozenset(choices)
        literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        self.lark = "start: TEXT\nTEXT: " + literals.replace("\x7f", r"\u007f")  # unlike JSON, Lark has no bare DEL

    def value_of(self, text: str) -> str:
        if text not in self._choices:
            raise InvalidOutputError("is none of the choices")
        return text


def gist(message: str) -> str:
    """The one line of llguidance's message that names the cause. The others quote its own grammar."""
    lines = message.splitlines()
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    return re.sub(r"^error: |^at \d+\(\d+\): ", "", cause)


def _long_space(max_whitespace: int) -> str:
    return f"{_SPACE}{{{max_whitespace + 1}}}"
