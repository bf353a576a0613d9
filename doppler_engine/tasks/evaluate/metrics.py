"""An evaluation's figures, in all and by group. A question's samples together are one observation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from statistics import fmean
from typing import Any

from doppler_engine.tasks.evaluate.config import EvaluateConfig
from doppler_engine.tasks.evaluate.rows import GradedChoice, GradedSample, Label, listed
from doppler_engine.tasks.intervals import Mean
from doppler_engine.tasks.outcomes import Outcome

_KS = sorted({*(2**power for power in range(20)), 5, 10, 100, 1000})  # of pass@k, besides the number of samples
_NOT_SHARES = ("mean_score", "tokens_per_sample")


class _Figures:
    def __init__(self) -> None:
        self._questions = 0
        self._means: dict[str, Mean] = {}

    def add(self, values: dict[str, float], cluster: Label) -> None:
        self._questions += 1
        for name, value in values.items():
            self._means.setdefault(name, Mean(is_share=name not in _NOT_SHARES)).add(value, cluster)

    def metrics(self) -> dict[str, Any]:
        found: dict[str, Any] = {"questions": self._questions}
        for name, mean in self._means.items():
            found |= mean.estimate().metrics(name)
        return found


def evaluation_metrics(rows: Iterable[Any]) -> dict[str, Any]:
    overall, groups = _Figures(), defaultdict[Label, _Figures](_Figures)
    for _, lines in groupby(rows, key=lambda row: row.id):
        first, *_ = samples = list(lines)
        values = first.accuracies() if isinstance(first, GradedChoice) else dict(_of_samples(samples))
        for figures in (overall, groups[first.group]):
            figures.add(values, first.cluster)
    if groups.keys() <= {None}:
        return overall.metrics()
    ordered = sorted(groups, key=lambda group: (group is None, isinstance(group, str), group))
    return overall.metrics() | {"groups": [{"group": group} | groups[group].metrics() for group in ordered]}


def evaluation_outcomes(task: EvaluateConfig, rows: Iterable[Any]) -> Iterator[Outcome]:
    """Each sample's outcome also has the figures of its whole question, which averaging leaves as they are."""
    for _, lines in groupby(rows, key=lambda row: row.id):
        samples = list(lines)
        shared = {} if isinstance(samples[0], GradedChoice) else dict(_of_samples(samples))
        yield from (_outcome(task, row, shared) for row in samples)


def _outcome(task: EvaluateConfig, row: GradedSample | GradedChoice, shared: dict[str, float]) -> Outcome:
    if isinstance(row, GradedChoice):
        values = row.accuracies()
        answer: str | None = row.text.strip()
        targets = [row.choices[index].strip() for index in listed(row.target)]
    else:
        figures = [("accuracy", bool(row.correct)), ("mean_score", row.score)]
        values = dict(reversed(figures) if task.grader == "f1" else figures)  # the main one first
        values |= {name: value for name, value in shared.items() if name.startswith(("pass_at_", "majority_at_"))}
        answer, targets = row.answer, row.expected or []
    return Outcome(
        row.id,
        values,
        shares=values.keys() - _NOT_SHARES,
        cluster=row.cluster,
        metadata={task.by.strip("{ }"): row.group} if task.by else None,
        prompt="\n".join(listed(row.prompt)),
        text=row.text,
        answer=answer,
        target=" | ".join(targets),
    )


def _of_samples(samples: list[GradedSample]) -> Iterator[tuple[str, float]]:
    count, right = len(samples), sum(bool(sample.correct) for sample in samples)
    yield "accuracy", right / count
    yield "mean_score", fmean(sample.score for sample in samples)
    if count > 1:
        for k in (*(k for k in _KS if k < count), count):
            yield f"pass_at_{k}", pass_at(k, count, right)
        yield f"majority_at_{count}", _is_majority_right(samples)
    yield "no_answer_rate", fmean(sample.answer is None for sample in samples)
    yield "cut_off_rate", fmean(sample.finish_reason == "length" for sample in samples)
    yield "tokens_per_sample", fmean(len(sample.token_ids) for sample in samples)


def pass_at(k: int, samples: int, right: int) -> float:
    """The unbiased estimator: the chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _is_majority_right(samples: list[GradedSample]) -> bool:
    """A sample without an answer has no vote. A tie goes to the answer that came first."""
    if not (votes := Counter(sample.vote for sample in samples if sample.vote is not None)):
        return False
    [(winner, _)] = votes.most_common(1)
    return bool(next(sample.correct for sample in samples if sample.vote == winner))
