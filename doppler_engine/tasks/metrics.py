"""A run's figures of quality. They come from its results alone, so a resumed or merged run has the same."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from doppler_engine.engine.results import Result, Row, Score, StructuredResult


class _Mean:
    """Welford's running mean and variance."""

    def __init__(self) -> None:
        self._count, self.value, self._squares = 0, 0.0, 0.0

    def add(self, observation: float) -> None:
        self._count += 1
        gap = observation - self.value
        self.value += gap / self._count
        self._squares += gap * (observation - self.value)

    @property
    def stderr(self) -> float | None:
        return math.sqrt(self._squares / (self._count - 1) / self._count) if self._count > 1 else None


def quality_metrics(outcomes: Iterable[Row]) -> dict[str, Any]:
    means: defaultdict[str, _Mean] = defaultdict(_Mean)
    is_scored = False
    for _, group in groupby(outcomes, key=lambda outcome: outcome.id):
        lines: list[Any] = list(group)
        is_scored = isinstance(lines[0], Score)
        for name, observation in _of_scores(lines) if is_scored else _of_samples(lines):
            means[name].add(observation)
    found: dict[str, Any] = {}
    for name, mean in sorted(means.items()):
        found |= {name: mean.value, f"{name}_stderr": mean.stderr}
    if is_scored:
        # Past 700 a float cannot hold the answer, and JSON has no infinity.
        mean, perplexity = means["mean_logprob"], math.exp(min(-means["mean_logprob"].value, 700))
        found |= {"perplexity": perplexity, "perplexity_stderr": mean.stderr and perplexity * mean.stderr}
    return found


def _of_samples(samples: list[Result]) -> Iterator[tuple[str, float]]:
    """A prompt's samples are alike, so together they are one observation."""
    yield "tokens_per_sample", fmean(len(sample.token_ids) for sample in samples)
    yield "stop_rate", fmean(sample.finish_reason == "stop" for sample in samples)
    if logprobs := [logprob for sample in samples for logprob in sample.logprobs]:
        yield "mean_logprob", fmean(logprobs)
    if validity := [sample.valid for sample in samples if isinstance(sample, StructuredResult)]:
        yield "valid_rate", fmean(validity)
    if samples[0].correct is not None:
        yield "accuracy", fmean(bool(sample.correct) for sample in samples)


def _of_scores(choices: list[Score]) -> Iterator[tuple[str, float]]:
    for choice in choices:
        if choice.is_answer is not False:
            per_token: dict[str, Sequence[float | None] | None] = {
                "mean_logprob": choice.logprobs,
                "kl_divergence": choice.kl_divergences,
                "top1_agreement": choice.top1_agreements,
            }
            for name, values in per_token.items():
                yield from ((name, value) for value in values or () if value is not None)
    if choices[0].is_answer is not None:
        yield "accuracy", bool(max(choices, key=lambda choice: choice.logprob).is_answer)
        yield (
            "accuracy_per_byte",
            bool(max(choices, key=lambda choice: choice.logprob / len(choice.text.encode())).is_answer),
        )
