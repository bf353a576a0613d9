"""The metrics that tasks share: of quality, from the rows alone, and of the work that was done."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from doppler_engine.backends.arithmetic import host_exp
from doppler_engine.backends.interface import Memory
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.results import Result, Row, Score, StructuredResult
from doppler_engine.engine.sequence import StepKind
from doppler_engine.engine.stats import acceptance
from doppler_engine.tasks.intervals import Estimate, Mean
from doppler_engine.tasks.outcomes import outcome_of_scores, token_values

HEADLINES = (
    "accuracy",
    "valid_rate",
    "kl_divergence",
    "top1_agreement",
    "logit_difference",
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
_PRINTED = ("perplexity", "accuracy", "accuracy_per_byte", "logit_difference", "kl_divergence", "top1_agreement")
_SHARES = ("accuracy", "accuracy_per_byte", "stop_rate", "valid_rate")
_RATES: dict[str, StepKind] = {
    "prefill_tokens_per_second": "prompt",
    "decode_tokens_per_second": "generated",
    "decode_gb_per_second": "generated",
}


def quality_metrics(rows: Iterable[Row]) -> dict[str, Any]:
    """A record is one observation, since its samples are alike, and so are its tokens."""
    means: dict[str, Mean] = {}
    over_tokens: defaultdict[str, Mean] = defaultdict(lambda: Mean(is_share=False))
    for _, group in groupby(rows, key=lambda row: row.id):
        lines: list[Any] = list(group)
        if isinstance(lines[0], Score):
            outcome = outcome_of_scores(lines)
            values, weights = outcome.values, outcome.weights
            for name, of_tokens in token_values(lines):
                for value in of_tokens:
                    over_tokens[name].add(value)
        else:
            values, weights = dict(_of_samples(lines)), {}
        for name, value in values.items():
            means.setdefault(name, Mean(is_share=name in _SHARES)).add(value, weight=weights.get(name, 1))
    estimates = {name: mean.estimate() for name, mean in sorted(means.items())}
    for name, mean in over_tokens.items():  # `NAME_stderr` keeps the meaning that version 1 gave it
        estimates[name] = estimates[name]._replace(stderr=mean.estimate().stderr)
    if "mean_logprob" in over_tokens:
        estimates["perplexity"] = perplexity_of(estimates["mean_logprob"])
    return {key: value for name, estimate in estimates.items() for key, value in estimate.metrics(name).items()}


def perplexity_of(logprob: Estimate) -> Estimate:
    def converted(value: float) -> float:
        return float(host_exp(np.array(-value)))  # it stays finite, and JSON has no infinity

    mean, stderr, interval = logprob
    ends = (converted(interval[1]), converted(interval[0])) if interval else None
    return Estimate(converted(mean), stderr and converted(mean) * stderr, ends)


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


def work_metrics(cores: Sequence[EngineCore]) -> dict[str, Any]:
    """Counts, speeds and memory over all cores, and the load on the first one's experts if it has any."""
    counts = [core.stats.counts() for core in cores]
    found: dict[str, Any] = {name: sum(each[name] for each in counts) for name in counts[0]}
    for name, kind in _RATES.items():
        amount = sum((core.speeds(core.stats)[name] or 0) * core.stats.seconds[kind] for core in cores)
        found[name] = amount / sum(core.stats.seconds[kind] for core in cores) if amount else None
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
    names = (*(name for name in headlines if name not in HEADLINES), *_PRINTED)
    return [quality_line(metrics, name) for name in names if isinstance(metrics.get(name), int | float)]


def quality_line(metrics: dict[str, Any], name: str) -> str:
    form = ".3e" if name == "kl_divergence" else ".4f"
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    return f"{name} {metrics[name]:{form}}" + ("" if low is None else f" (95% interval {low:{form}} to {high:{form}})")


def measured(metrics: dict[str, Any], shown: Iterable[tuple[str, str, float]]) -> list[str]:
    return [text.format(metrics[key] * scale) for key, text, scale in shown if metrics[key] is not None]


def speed_notes(metrics: dict[str, Any]) -> list[str]:
    if "generated_tokens" not in metrics:
        return []
    tokens = metrics["generated_tokens"] or metrics["prompt_tokens"]
    validity = [f"{metrics['valid_rate']:.1%} valid"] if "valid_rate" in metrics else []
    return ["; ".join([*validity, f"{tokens:,} tokens", *measured(metrics, SPEEDS)])]
