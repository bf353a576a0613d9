"""The lines of results.jsonl."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

FinishReason = Literal["stop", "length", "invalid"]


class TopLogprob(TypedDict):
    token_id: int
    logprob: float


@dataclass(frozen=True)
class Row:
    """Any line. `INEXACT` names the fields that are not compared when a run is replayed on another device."""

    id: str | int
    sample: int

    INEXACT: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True)
class Result(Row):
    """One generated sample."""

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

    INEXACT = ("logprobs", "top_logprobs")


@dataclass(frozen=True)
class StructuredResult(Result):
    """One sample of task=structured. Its `text` is the answer, without the reasoning."""

    output: Any
    valid: bool
    error: str | None
    reasoning: str | None
    reasoning_finish_reason: Literal["stop", "length"] | None


@dataclass(frozen=True)
class Score(Row):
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


@dataclass(frozen=True)
class TrainingStep(Row):
    """One step of task=train. Its `id` counts from 1."""

    epoch: int
    tokens: int
    learning_rate: float
    loss: float
    gradient_norm: float
    validation_loss: float | None
    adapter_sha256: str | None

    INEXACT = ("gradient_norm", "adapter_sha256")


@dataclass(frozen=True)
class Trial(Row):
    """One candidate of task=tune."""

    changes: dict[str, Any]
    refusal: str | None

    INEXACT = ("refusal",)
