"""The metrics that tasks share: of quality, from the rows alone, and of the work that was done."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Memory
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.results import Result, Row, Score, StructuredResult
from doppler_engine.engine.stats import acceptance

HEADLINES = (
    "accuracy",
    "valid_rate",
    "kl_divergence",
    "top1_agreement",
    "perplexity",
    "mean_logprob",
    "acceptance_rate",
    "decode_tokens_per_second",
    "prefill_tokens_per_second",
)
SPEEDS = (
    ("prefill_tokens_per_second", "prefill {:,.1f} tokens/s", 1),
    ("decode_tokens_per_second", "decode {:,.1f} tokens/s", 1),
    ("time_to_first_token_seconds", "first token {:,.1f} ms", 1e3),
)
_PRINTED = ("perplexity", "accuracy", "accuracy_per_byte", "kl_divergence", "top1_agreement")
_RATES: dict[str, TokenClass] = {
    "prefill_tokens_per_second": "prompt",
    "decode_tokens_per_second": "generated",
    "decode_gb_per_second": "generated",
}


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


def quality_metrics(rows: Iterable[Row]) -> dict[str, Any]:
    means: defaultdict[str, _Mean] = defaultdict(_Mean)
    is_scored = False
    for _, group in groupby(rows, key=lambda row: row.id):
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


def work_metrics(cores: Sequence[EngineCore]) -> dict[str, Any]:
    """Counts, speeds and memory over all cores, and the load on the first one's experts if it has any."""
    counts = [core.stats.counts() for core in cores]
    found: dict[str, Any] = {name: sum(each[name] for each in counts) for name in counts[0]}
    for name, token_class in _RATES.items():
        amount = sum((core.speeds(core.stats)[name] or 0) * core.stats.seconds[token_class] for core in cores)
        found[name] = amount / sum(core.stats.seconds[token_class] for core in cores) if amount else None
    firsts = (core.stats.first_token_seconds for core in cores)
    found["time_to_first_token_seconds"] = min(filter(None, firsts), default=None)
    seconds, is_reused = sum(core.load_seconds for core in cores), all(core.placement.weights_reused for core in cores)
    loading = loading_metrics(seconds, is_reused, Memory.total([core.memory for core in cores]))
    return found | acceptance(found) | cores[0].observer.expert_load.metrics() | loading


def loading_metrics(seconds: float, weights_reused: bool, memory: Memory) -> dict[str, Any]:
    return {
        "load_seconds": seconds,
        "weights_reused": weights_reused,
        "weight_bytes": memory.weight_bytes,
        "cache_bytes": memory.cache_bytes,
        "peak_device_bytes": memory.device_bytes,
    }


def quality_lines(metrics: dict[str, Any], headlines: Sequence[str]) -> list[str]:
    """The shared metrics that are worth printing, after a task's own headlines."""
    lines = []
    for name in (*(name for name in headlines if name not in HEADLINES), *_PRINTED):
        if isinstance(value := metrics.get(name), int | float):
            form, error = ".3e" if name == "kl_divergence" else ".4f", metrics.get(f"{name}_stderr")
            lines.append(f"{name} {value:{form}}" + ("" if error is None else f" +/- {error:{form}}"))
    return lines


def measured(metrics: dict[str, Any], shown: Iterable[tuple[str, str, float]]) -> list[str]:
    return [text.format(metrics[key] * scale) for key, text, scale in shown if metrics[key] is not None]


def speed_notes(metrics: dict[str, Any]) -> list[str]:
    if "generated_tokens" not in metrics:
        return []
    tokens = metrics["generated_tokens"] or metrics["prompt_tokens"]
    validity = [f"{metrics['valid_rate']:.1%} valid"] if "valid_rate" in metrics else []
    return ["; ".join([*validity, f"{tokens:,} tokens", *measured(metrics, SPEEDS)])]
