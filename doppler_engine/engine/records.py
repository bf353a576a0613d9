"""The kinds of record that tasks read, and the check of one record."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from doppler_engine.config.schema import find_faults
from doppler_engine.config.tree import is_deeper
from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_JSON_LEVELS
from doppler_engine.text.patterns import Expected
from doppler_engine.textfile import is_unicode

Record = Mapping[str, Any]
Match = Literal["exact", "contains", "regex"]


@dataclass(frozen=True)
class RecordKind:
    """A record has the keys of exactly one of `shapes`. A bare text stands for a record with the first."""

    schema: str
    shapes: tuple[tuple[str, ...], ...]
    text_columns: tuple[str, ...]  # a CSV file has one of these
    other_columns: tuple[str, ...]

    def checked(self, record: Any) -> Record:
        fields = {self.shapes[0][0]: record} if isinstance(record, str) else record
        if not isinstance(fields, Mapping):
            raise InputError(f"expected a text or a record, not {type(record).__name__}")
        if is_deeper(abridged := _abridged(fields), MAX_JSON_LEVELS):
            raise InputError(f"the record has more than {MAX_JSON_LEVELS} levels")
        _refuse_bad_keys(abridged)
        if find_faults(abridged, self.schema):
            faults = find_faults(dict(fields), self.schema)
            raise InputError("; ".join(f"{key} {problem}" for key, problem in faults))
        if fields.keys() & {key for shape in self.shapes for key in shape} not in map(set, self.shapes):
            raise InputError(f"a record needs exactly one of: {'; '.join(' + '.join(shape) for shape in self.shapes)}")
        return fields


def _refuse_bad_keys(fields: Record) -> None:
    """A schema takes it for granted that keys are texts. Those inside `metadata` must fit a results file too."""
    if not all(isinstance(key, str) for key in fields):
        raise InputError("a record's keys must be texts")
    nodes: list[Any] = [fields]
    while nodes:
        if isinstance(node := nodes.pop(), list):
            nodes += node
        elif isinstance(node, dict):
            if broken := [key for key in node if isinstance(key, str) and not is_unicode(key)]:
                raise InputError(f"the key {broken[0]!a} is not valid Unicode")
            nodes += node.values()


def _abridged(fields: Record) -> dict[str, Any]:
    """With the same faults or none. Checking each of many token ids takes longer than a GPU needs to prefill them."""
    ids = fields.get("token_ids")
    if type(ids) is list and len(ids) > 2 and all(type(token) is int for token in ids):
        return {**fields, "token_ids": [min(ids), max(ids)]}
    return dict(fields)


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
    ("text", "completion"),
    ("id", "prompt"),
)


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Says where the record stands in any refusal."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def expected_of(match: Match | None, record: Record) -> Expected | None:
    answers = record.get("expected")
    if match is None:
        if answers is not None:
            raise InputError("the record has `expected`; set task.match to exact, contains or regex")
        return None
    if answers is None:
        raise InputError(f"task.match={match} needs `expected` in every record")
    return Expected([answers] if isinstance(answers, str) else list(answers), match)


def continuations_of(record: Record) -> list[str]:
    return list(record.get("choices") or [record["continuation"]])


def answer_of(record: Record) -> int | None:
    answer: int | None = record.get("answer")
    if answer is not None and answer >= len(record["choices"]):
        raise InputError(f"answer {answer} is not among the {len(record['choices'])} choices, which count from 0")
    return answer
