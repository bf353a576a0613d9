"""The kinds of record that tasks read, and the check of one record."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any, Literal

from doppler_engine.config.schema import find_faults, load_schema
from doppler_engine.config.tree import is_deeper
from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_JSON_LEVELS
from doppler_engine.text.patterns import Expected
from doppler_engine.text.tool_calls import ExpectedCalls, call_of
from doppler_engine.textfile import is_unicode

Record = Mapping[str, Any]
Match = Literal["exact", "contains", "regex", "tool_calls"]

log = logging.getLogger(__name__)

_MISSPELT = 0.85  # difflib's ratio for about one wrong letter
_SHAREGPT_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class RecordKind:
    """A record has the keys of exactly one of `shapes`. A bare text stands for a record with the first."""

    schema: str
    shapes: tuple[tuple[str, ...], ...]
    text_columns: tuple[str, ...]  # a CSV file has one of these
    other_columns: tuple[str, ...]
    numbers_key: str = "token_ids"  # the field that may hold very many numbers
    number_types: tuple[type, ...] = (int,)

    def checked(self, record: Any) -> Record:
        fields = {self.shapes[0][0]: record} if isinstance(record, str) else record
        if not isinstance(fields, Mapping):
            raise InputError(f"expected a text or a record, not {type(record).__name__}")
        if not all(isinstance(key, str) for key in fields):
            raise InputError("a record's keys must be texts")
        fields = self._in_our_terms(fields)
        if is_deeper(abridged := self._abridged(fields), MAX_JSON_LEVELS):
            raise InputError(f"the record has more than {MAX_JSON_LEVELS} levels")
        _refuse_bad_keys(abridged)
        if find_faults(abridged, self.schema):
            faults = find_faults(dict(fields), self.schema)
            raise InputError("; ".join(f"{key} {problem}" for key, problem in faults))
        if not self._has_shape(fields):
            raise InputError(f"a record needs exactly one of: {'; '.join(' + '.join(shape) for shape in self.shapes)}")
        return fields

    def _abridged(self, fields: Record) -> dict[str, Any]:
        """The record with only the extremes of its numbers. A schema is slow over many, and faults these if any."""
        given = fields.get(self.numbers_key)
        numbers = list(given.values()) if isinstance(given, dict) else given if isinstance(given, list) else []
        # NaN, which is unequal to itself, has no place in an order.
        if not numbers or not all(type(each) in self.number_types and each == each for each in numbers):
            return dict(fields)
        extremes = {"least": min(numbers), "most": max(numbers)}
        return {**fields, self.numbers_key: extremes if isinstance(given, dict) else list(extremes.values())}

    @cached_property
    def _shape_keys(self) -> set[str]:
        return {key for shape in self.shapes for key in shape}

    @cached_property
    def _known_keys(self) -> set[str]:
        return set(load_schema(self.schema)["properties"])

    def _has_shape(self, fields: Record) -> bool:
        return fields.keys() & self._shape_keys in map(set, self.shapes)

    def _is_text(self, given: Record) -> bool:
        return "text" in self._shape_keys and given.get("text") is not None

    def _in_our_terms(self, given: Record) -> Record:
        """As data sets are published: a null is an absent value, and further fields become metadata."""
        known = self._known_keys - ({"tools"} if self._is_text(given) else set())  # a text has its tools written out
        # A data set of medical trials has such a column too. Entries under a misspelt key are refused below.
        if not any(are_entries(value) for key, value in given.items() if key.lower().startswith("interven")):
            known -= {"interventions"}
        fields = {key: value for key, value in given.items() if value is not None or key not in self._known_keys}
        if "messages" in known and fields.get("conversations") is not None and not fields.keys() & self._shape_keys:
            fields["messages"] = _sharegpt_messages(fields.pop("conversations"))
        if "messages" in known:
            _adopt_layouts(fields, has_answers="completion" in known)
        if "tools" in known and "tools" in fields:
            fields["tools"] = _openai_tools(fields["tools"])
        if not self._has_shape(fields):  # its unknown keys may be misspelt, and are refused as such
            return fields
        options = tuple(known - self._shape_keys - {"id", "metadata"})
        options += ("system",) * ("messages" in fields)
        further = {
            key: fields.pop(key)
            for key, value in list(fields.items())
            if key not in known and not (value and _seems_meant_to_act(key, options))
        }
        if further:
            _notice_further(tuple(further))
            own = fields.get("metadata", {})
            can_merge = isinstance(own, dict) and not own.keys() & further.keys()
            fields["metadata"] = (own if can_merge else {"metadata": own}) | further
        return fields


def are_entries(value: object) -> bool:
    """Whether a record's field may be meant as the engine's `interventions`."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, Mapping) and not {"op", "stage"}.isdisjoint(each) for each in items)


@lru_cache
def _seems_meant_to_act(key: str, options: tuple[str, ...]) -> bool:
    """Passing over a misspelt option, or a part of a conversation, would silently give other results."""
    return bool(get_close_matches(key.lower(), options, cutoff=_MISSPELT))


@lru_cache  # so that it is said once, and not for each record
def _notice_further(keys: tuple[str, ...]) -> None:
    log.info("these fields of the records do not act, and are kept as metadata: %s", ", ".join(map(ascii, keys)))


def _adopt_layouts(fields: dict[str, Any], *, has_answers: bool) -> None:
    """Alpaca's instruction, input and output, and TRL's prompts and completions that are lists of messages."""
    if isinstance(fields.get("instruction"), str) and not fields.keys() & {"prompt", "messages", "token_ids", "text"}:
        if not isinstance(addition := fields.pop("input", None) or "", str) or fields.get("history"):
            raise InputError("an `instruction` can have a text as its `input`, and no `history`; or give `messages`")
        fields["prompt"] = "\n\n".join(filter(None, [fields.pop("instruction"), addition]))
        if has_answers and fields.get("output") is not None:
            fields["completion"] = fields.pop("output")
        if system := fields.pop("system", None):
            turns = {"system": system, "user": fields["prompt"]}
            fields["prompt"] = [{"role": role, "content": content} for role, content in turns.items()]
    if "messages" in fields:
        if has_answers and "prompt" in fields and "completion" not in fields:
            del fields["prompt"]  # as in UltraChat, it repeats the first message
    elif isinstance(asked := fields.get("prompt"), list) and all(isinstance(turn, dict) for turn in asked):
        if not has_answers:
            fields["messages"] = fields.pop("prompt")
        elif "completion" in fields:
            answer = fields.pop("completion")
            context = [
                turn | {"weight": 0} if turn.get("role") == "assistant" else turn for turn in fields.pop("prompt")
            ]
            fields["messages"] = context + (
                answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
            )


def _sharegpt_messages(turns: Any) -> Any:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError("`conversations` must be a list of turns, each with `from` and `value`")
    return [turn if "role" in turn else _sharegpt_message(dict(turn), number) for number, turn in enumerate(turns)]


def _sharegpt_message(turn: dict[str, Any], number: int) -> dict[str, Any]:
    speaker, text = turn.pop("from", None), turn.pop("value", None)
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        raise InputError(
            f"conversations.{number}.from must be one of {', '.join(_SHAREGPT_ROLES)}, not {speaker!r:.60}"
        )
    if not isinstance(text, str):
        raise InputError(f"conversations.{number}.value must be a text")
    rest = {key: value for key, value in turn.items() if value is not None}
    rest["role"] = _SHAREGPT_ROLES[speaker]
    if speaker != "function_call":
        return rest | {"content": text}
    try:
        calls = list(map(call_of, given if isinstance(given := json.loads(text), list) else [given]))
    except (ValueError, RecursionError) as error:
        raise InputError(f"conversations.{number}.value must be a call as JSON, or a list of them: {error}") from error
    return rest | {"tool_calls": [{"type": "function", "function": call._asdict()} for call in calls]}


def _openai_tools(tools: Any) -> Any:
    """Data sets hold them as JSON text, and often as bare functions. Clients write null for what they leave out."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools.strip() or "[]")
        except (ValueError, RecursionError) as error:
            raise InputError(f"`tools` is a text, but not valid JSON: {error}") from error
    return list(map(_openai_tool, tools)) if isinstance(tools, list) else tools


def _openai_tool(tool: Any) -> Any:
    if isinstance(tool, dict) and "name" in tool and "type" not in tool:
        tool = {"type": "function", "function": tool}
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    return tool | {"function": {key: value for key, value in function.items() if value is not None}}


def _refuse_bad_keys(fields: Record) -> None:
    """Refuses a key that is not valid Unicode, at any depth: `metadata` is copied to the results file."""
    nodes: list[Any] = [fields]
    while nodes:
        if isinstance(node := nodes.pop(), list):
            nodes += node
        elif isinstance(node, dict):
            if broken := [key for key in node if isinstance(key, str) and not is_unicode(key)]:
                raise InputError(f"the key {broken[0]!a} is not valid Unicode")
            nodes += node.values()


PROMPT_RECORD = RecordKind(
    "prompt.json", (("prompt",), ("messages",), ("token_ids",)), ("prompt",), ("id", "stream", "expected")
)
SCORE_RECORD = RecordKind(
    "score_record.json",
    (("text",), ("token_ids",), ("context", "continuation"), ("context", "choices", "answer")),
    ("text", "continuation"),
    ("id", "context"),
)
TRAINING_RECORD = RecordKind(
    "training_record.json",
    (("text",), ("prompt", "completion"), ("messages",)),
    ("text", "completion", "instruction"),
    ("id", "prompt", "input", "output", "system"),
)


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Says where the record stands in any refusal."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def expected_of(match: Match | None, record: Record) -> Expected | ExpectedCalls | None:
    answers = record.get("expected")
    if match is None:
        if answers is not None:
            raise InputError("the record has `expected`; set task.match to exact, contains, regex or tool_calls")
        return None
    if answers is None:
        raise InputError(f"task.match={match} needs `expected` in every record")
    listed = list(answers) if isinstance(answers, list | tuple) else [answers]
    if match == "tool_calls":
        if not record.get("tools"):
            raise InputError("task.match=tool_calls needs `tools` in every record")
        try:
            return ExpectedCalls(list(map(call_of, listed)))
        except ValueError as error:
            raise InputError(f"task.match=tool_calls needs a list of calls in `expected`, but {error}") from error
    if not listed or any(isinstance(answer, dict) for answer in listed):
        raise InputError(f"task.match={match} needs texts in `expected`; a list of calls is for task.match=tool_calls")
    return Expected(list(map(str, listed)), match)


def continuations_of(record: Record) -> list[str]:
    return list(record.get("choices") or [record["continuation"]])


def answer_of(record: Record) -> int | None:
    answer: int | None = record.get("answer")
    if answer is not None and answer >= len(record["choices"]):
        raise InputError(f"answer {answer} is not among the {len(record['choices'])} choices, which count from 0")
    return answer
