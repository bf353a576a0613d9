"""The lines of results.jsonl."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

FinishReason = Literal["stop", "length", "invalid"]


class TopLogprob(TypedDict):
    token_id: int
    logprob: float


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """As a message's `tool_calls` has it."""

    id: str
    type: Literal["function"]
    function: FunctionCall


@dataclass(frozen=True)
class Row:
    """A line of results.jsonl: the base of each task's rows."""

    id: str | int
    sample: int

    INEXACT: ClassVar[tuple[str, ...]] = ()  # the fields that are not compared in a replay on another device
    FORMAT: ClassVar[str] = "row"  # its entry in storage.FORMATS


class _Probed:
    """`probes` has the NumPy arrays of a call's probes. It is no field, and so no part of a file or of equality."""

    probes: Mapping[str, Any] = MappingProxyType({})


P = TypeVar("P", bound=_Probed)


def with_probes(row: P, arrays: Mapping[str, Any]) -> P:
    object.__setattr__(row, "probes", arrays)
    return row


@dataclass(frozen=True)
class _Sample(Row, _Probed):
    prompt: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    token_texts: list[str]
    logprobs: list[float]
    top_logprobs: list[list[TopLogprob]] | None
    text: str
    finish_reason: FinishReason
    expected: list[str] | None
    correct: bool | None
    metadata: Any


@dataclass(frozen=True)
class _Validated(_Sample):
    """A base of its own, so that these come before `reasoning` among StructuredResult's arguments."""

    output: Any
    valid: bool
    error: str | None


@dataclass(frozen=True)
class Result(_Sample):
    """One generated sample. `text` is all of it, and `answer` is that without the reasoning and the tool calls."""

    # Programs written before these existed do not pass them.
    stop_token_id: int | None = field(default=None, kw_only=True)
    stop_logprob: float | None = field(default=None, kw_only=True)
    answer: str = field(default="", kw_only=True)
    reasoning: str | None = field(default=None, kw_only=True)
    reasoning_finish_reason: Literal["stop", "length"] | None = field(default=None, kw_only=True)
    tool_calls: list[ToolCall] | None = field(default=None, kw_only=True)
    tool_call_error: str | None = field(default=None, kw_only=True)

    INEXACT = ("logprobs", "top_logprobs")
    FORMAT = "result"


@dataclass(frozen=True)
class StructuredResult(Result, _Validated):
    """One sample of task=structured. Its `text` is the answer, without the reasoning."""

    reasoning: str | None = None
    reasoning_finish_reason: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Score(Row, _Probed):
    """One scored text, continuation or choice."""

    text: str
    token_ids: list[int]
    token_texts: list[str]
    logprobs: list[float | None]
    logprob: float
    is_greedy: bool
    kl_divergences: list[float | None] | None
    top1_agreements: list[bool | None] | None
    is_answer: bool | None
    metadata: Any

    INEXACT = ("logprobs", "logprob", "is_greedy", "kl_divergences", "top1_agreements")
