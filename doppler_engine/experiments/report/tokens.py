"""A sample's tokens as spans of text, each shaded by its log-probability."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from doppler_engine.runtime.results import Result, Score

MOST_TOKENS = 400
# A span's shade is the number of these that its negative log-probability reaches.
SHADE_BOUNDS = (0.1, 0.5, 1, 2, 4, 8)


@dataclass(frozen=True)
class TokenSpan:
    text: str
    logprob: float
    token_count: int

    @property
    def shade(self) -> int:
        return bisect_right(SHADE_BOUNDS, -self.logprob)

    @property
    def tip(self) -> str:
        tokens = f", over {self.token_count} tokens" if self.token_count > 1 else ""
        return f"log p {self.logprob:.3f}, p {math.exp(self.logprob):.3g}{tokens}"


@dataclass(frozen=True)
class Shaded:
    context: str
    spans: list[TokenSpan]
    left_out: int


def shaded(outcome: Result | Score) -> Shaded:
    tokens = list(zip(outcome.token_texts, outcome.logprobs, strict=True))
    scored = [(text, logprob) for text, logprob in tokens if logprob is not None]
    spans, pending = [], []
    for text, logprob in scored[:MOST_TOKENS]:
        # A token that ends inside a character has no text, so it shares the span of the one that completes it.
        pending.append(logprob)
        if text:
            spans.append(TokenSpan(text, math.fsum(pending), len(pending)))
            pending = []
    if pending:
        spans.append(TokenSpan("", math.fsum(pending), len(pending)))
    context = "".join(text for text, logprob in tokens if logprob is None)
    return Shaded(context, spans, max(0, len(scored) - MOST_TOKENS))
