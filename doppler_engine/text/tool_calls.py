"""Reading, writing and comparing tool calls. The formats are in conf/tool_calls.yaml."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from doppler_engine.bundled import CONF
from doppler_engine.config.tree import is_deeper
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_JSON_LEVELS
from doppler_engine.text.chat import Message

Json = dict[str, Any]

SLOT = re.compile("(NAME|ARGUMENTS|CALLID)")
_SPACE = re.compile(r"\s*")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Call(NamedTuple):
    name: str
    arguments: Json


class Parsed(NamedTuple):
    calls: list[Call]
    text: str  # the words among the calls, and all from the first call that does not parse
    error: str | None


class ToolFormat(NamedTuple):
    signs: Sequence[str]
    markers: Sequence[str]
    states: Sequence[str]
    head: str
    body: Literal["object", "list", "json", "xml"]
    tail: str
    openings: Sequence[str]
    calls: Sequence[str]
    between: str | None
    closing: str
    leads: Mapping[str, str]
    stop: str | None
    in_content: bool

    def parse(self, text: str, parameters: Mapping[str, Json]) -> Parsed:
        """`text` begins with a marker. `parameters` has each tool's schema, by its name."""
        calls, words, error = list[Call](), list[str](), None
        while text:
            try:
                found, end = self._read(text, parameters)
            except (ValueError, RecursionError) as fault:
                words.append(text)
                error = "the call is nested too deeply" if isinstance(fault, RecursionError) else str(fault)
                break
            calls += found
            following = min((at for marker in self.markers if (at := text.find(marker, end)) >= 0), default=len(text))
            words.append(text[end:following].strip())
            text = text[following:]
        return Parsed(calls, "\n\n".join(filter(None, words)), error)

    def _read(self, text: str, parameters: Mapping[str, Json]) -> tuple[list[Call], int]:
        if not (head := re.match(self.head, text)):
            raise ValueError("the call does not begin as its format requires")
        try:
            body, end = (
                _xml_arguments(text, head.end(), parameters.get(head["name"], {}))
                if self.body == "xml"
                else json.JSONDecoder().raw_decode(text, _after_space(text, head.end()))
            )
        except json.JSONDecodeError as error:
            raise ValueError(f"the call is not valid JSON: {error.msg}") from error
        if not (tail := re.compile(self.tail).match(text, _after_space(text, end))):
            raise ValueError("the call does not end as its format requires")
        if self.body in ("json", "xml"):
            body = {"name": head["name"], "arguments": body}
        calls = list(map(call_of, body if self.body == "list" and isinstance(body, list) and body else [body]))
        if unknown := [call.name for call in calls if call.name not in parameters]:
            raise ValueError(f"there is no tool {unknown[0]!r:.80}")
        return calls, tail.end()

    def with_calls_in_content(self, message: Message) -> Message:
        """For a `normalised` message."""
        plain = dict(message)
        try:
            calls = list(map(call_of, plain.pop("tool_calls", ())))
        except ValueError as error:
            raise InputError(f"in a message's `tool_calls`, {error}") from error
        if not calls:
            return message
        written = (self.between or "").join(map(self._written, calls))
        return plain | {"content": plain["content"] + self.openings[0] + written + self.closing}

    def _written(self, call: Call) -> str:
        values = {"NAME": call.name, "ARGUMENTS": json.dumps(call.arguments, ensure_ascii=False)}
        return SLOT.sub(lambda slot: values[slot[0]], self.calls[0])


@cache
def tool_formats() -> dict[str, ToolFormat]:
    return {name: ToolFormat(**fields) for name, fields in read_yaml(CONF / "tool_calls.yaml").items()}


def tool_format_in(template: str) -> str | None:
    source = template.replace('\\"', '"')
    return next((name for name, each in tool_formats().items() if all(sign in source for sign in each.signs)), None)


def call_of(given: Any) -> Call:
    """From a model's object or OpenAI's. Raises ValueError."""
    if isinstance(given, dict) and isinstance(given.get("function"), dict):
        given = given["function"]
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ValueError("the call has no `name`")
    if stray := given.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError(f"the call has {min(stray)!r:.80} outside its `arguments`")
    arguments = given.get("arguments", given.get("parameters", {}))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # it must fit a results file
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict) or is_deeper(arguments, MAX_JSON_LEVELS):
        raise ValueError(f"the call's `arguments` are not a JSON object of up to {MAX_JSON_LEVELS} levels")
    return Call(given["name"], arguments)


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _xml_arguments(text: str, at: int, schema: Json) -> tuple[Json, int]:
    arguments = {}
    while found := _PARAMETER.match(text, at):
        arguments[found[1]] = _xml_value(found[2], declared_types(schema.get("properties", {}).get(found[1])))
        at = found.end()
    return arguments, at


def declared_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    own, branches = schema.get("type"), (schema.get(key) for key in ("anyOf", "oneOf"))
    types = {each for each in (own if isinstance(own, list) else [own]) if isinstance(each, str)}
    return types.union(*(declared_types(each) for listed in branches if isinstance(listed, list) for each in listed))


def _xml_value(text: str, types: set[str]) -> Any:
    """A string is written bare, so only the schema tells "1" from 1. Some templates write Python's True and None."""
    for read in () if types == {"string"} else (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
            value = json.loads(json.dumps(read(text), allow_nan=False))
            kind = _TYPES.get(type(value), "string")
            if "string" not in types or kind in types or (kind == "integer" and "number" in types):
                return value
    return text


@dataclass(frozen=True)
class ExpectedCalls:
    calls: list[Call]

    @property
    def answers(self) -> list[str]:
        return [json.dumps([call._asdict() for call in self.calls], ensure_ascii=False)]

    def are(self, calls: Sequence[Call]) -> bool:
        return canonical_calls(calls) == canonical_calls(self.calls)


def canonical_calls(calls: Sequence[Call]) -> str:
    """The same text for the same calls in any order. 1 equals 1.0, but not true."""
    return f"[{', '.join(sorted(map(_canonical, calls)))}]"


def _canonical(call: Call) -> str:
    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(call), parse_float=number), sort_keys=True)
