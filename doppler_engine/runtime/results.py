"""The lines of results.jsonl."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

FinishReason = Literal["stop", "length", "invalid"]


class TopLogprob(TypedDict):
    token_id: int
    logprob: float


@dataclass(frozen=True)
class Result:
    """One generated sample."""

    id: str | int
    sample: int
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
class StructuredResult(Result):
    """One sample of task=structured. Its `text` is the answer, without the reasoning."""

    output: Any
    valid: bool
    error: str | None
    reasoning: str | None
    reasoning_finish_reason: Literal["stop", "length"] | None


@dataclass(frozen=True)
class Score:
    """One scored text, continuation or choice."""

    id: str | int
    sample: int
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


Outcome = Result | Score
