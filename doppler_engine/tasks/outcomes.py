"""How each question went: what `doppler compare` and the report need to know of a task's rows."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import Any

from doppler_engine.engine.results import Result, Row, Score, StructuredResult


@dataclass(frozen=True)
class Outcome:
    """One attempt at the question `id`. Attempts at the same question are averaged."""

    id: str | int
    values: Mapping[str, float]  # by metric, the main one first; a metric whose values are bools is a share
    weights: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # of a mean over tokens: their number
    shares: Collection[str] = field(default=(), kw_only=True)  # further metrics that are shares, such as pass@k
    cluster: Hashable = field(default=None, kw_only=True)  # questions that share one are not independent
    metadata: Any = field(default=None, kw_only=True)  # the fields that `--cluster` can name
    # The rest is shown where configurations disagree.
    prompt: str = field(default="", kw_only=True)
    text: str = field(default="", kw_only=True)  # all that the model wrote
    answer: str | None = field(default="", kw_only=True)  # None if it gave none
    target: str = field(default="", kw_only=True)


def shared_outcomes(settings: object, rows: Iterable[Row]) -> Iterator[Outcome]:
    """Of a task whose rows are `Result`s or `Score`s."""
    for _, group in groupby(rows, key=lambda row: row.id):
        lines: list[Any] = list(group)
        yield from [outcome_of_scores(lines)] if isinstance(lines[0], Score) else map(_of_sample, lines)


def _of_sample(sample: Result) -> Outcome:
    values: dict[str, float] = {} if sample.correct is None else {"accuracy": sample.correct}
    if isinstance(sample, StructuredResult):
        values["valid_rate"] = sample.valid
    return Outcome(
        sample.id,
        values,
        metadata=sample.metadata,
        prompt=sample.prompt,
        text=sample.text,
        answer=sample.answer if sample.answer.strip() or sample.tool_calls else None,
        target=" | ".join(map(str, sample.expected or ())),
    )


def token_values(choices: list[Score]) -> Iterator[tuple[str, list[float]]]:
    """Each figure that a record has for its tokens. Wrong choices are left out."""
    fields = {"kl_divergence": "kl_divergences", "top1_agreement": "top1_agreements", "mean_logprob": "logprobs"}
    for name, attribute in fields.items():
        lists = (getattr(choice, attribute) or () for choice in choices if choice.is_answer is not False)
        if found := [value for values in lists for value in values if value is not None]:
            yield name, found


def outcome_of_scores(choices: list[Score]) -> Outcome:
    """Of one record: a text, a continuation, or a question's choices."""
    chosen = max(choices, key=lambda choice: choice.logprob)
    values: dict[str, float] = {}
    if chosen.is_answer is not None:
        by_byte = max(choices, key=lambda choice: choice.logprob / len(choice.text.encode()))
        values = {"accuracy": chosen.is_answer, "accuracy_per_byte": bool(by_byte.is_answer)}
        right, wrong = (max(each.logprob for each in choices if each.is_answer is side) for side in (True, False))
        values["logit_difference"] = right - wrong
    per_token = dict(token_values(choices))
    return Outcome(
        chosen.id,
        values | {name: fmean(each) for name, each in per_token.items()},
        weights={name: len(each) for name, each in per_token.items()},
        metadata=chosen.metadata,
        prompt="".join(text for text, log in zip(chosen.token_texts, chosen.logprobs, strict=True) if log is None),
        text=chosen.text,
        answer=chosen.text,
        target=" | ".join(choice.text for choice in choices if choice.is_answer),
    )
