"""What generation returns."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict


class TopLogprob(TypedDict):
    token_id: int
    logprob: float


@dataclass(frozen=True)
class Result:
    """One sample: a line of results.jsonl."""

    id: str | int
    sample: int
    prompt: str
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[list[TopLogprob]] | None
    text: str
    finish_reason: Literal["stop", "length"]
    metadata: Any
