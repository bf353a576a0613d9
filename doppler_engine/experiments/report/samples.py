"""The samples that a page shows side by side, each token shaded by its log-probability. Only their start is read."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.engine.results import Result, Score, StructuredResult
from doppler_engine.errors import InputError
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.values import SEED, TableRow, evenly, grouped, number_text, settings_text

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


MOST_CARDS = 12
MOST_RECORDS = 50
MOST_COMPARISONS = 24
SEARCHED_SAMPLES = 1000

Text = Result | Score


@dataclass(frozen=True)
class SampleCard:
    """One sample. Each badge is a text and its tone."""

    title: str
    settings: str
    prompt: str
    expected: list[str] | None
    tokens: Shaded
    badges: list[tuple[str, str]]
    summary: str


@dataclass(frozen=True)
class CardRow:
    title: str
    cards: list[SampleCard]

    @property
    def shares_prompt(self) -> bool:
        return all(
            (card.prompt, card.expected) == (self.cards[0].prompt, self.cards[0].expected) for card in self.cards
        )


@dataclass(frozen=True)
class Samples:
    comparisons: list[CardRow]
    notes: list[str]


class _Identity(NamedTuple):
    id: str | int
    sample: int
    noun: str


def run_samples(run: StoredRun) -> Samples:
    """A comparison for each record: its samples, or its choices."""
    records = groupby(_with_choice(_texts(run)), key=lambda pair: pair[0].id)
    comparisons = [
        CardRow(
            f"Record {record}",
            [_card(one, chosen, f"{_identity(one).noun} {one.sample}") for one, chosen in islice(pairs, MOST_CARDS)],
        )
        for record, pairs in islice(records, MOST_RECORDS)
    ]
    shown, total = sum(len(comparison.cards) for comparison in comparisons), run.metrics["samples"]
    note = (
        f"Showing {shown:,} of {total:,} samples: up to {MOST_CARDS} from each of the first "
        f"{len(comparisons)} records. All are in results.jsonl."
    )
    return Samples(comparisons, [note] if shown < total else [])


def sweep_samples(path: Path, keys: Sequence[str], complete: Sequence[TableRow]) -> Samples:
    """A comparison for each id and sample, across jobs. Those that most jobs have come first."""
    notes, jobs = [], []
    counts: Counter[_Identity] = Counter()
    for row in _compared_jobs(keys, complete):
        try:
            run = StoredRun(path / str(row["job"]))
            counts.update([_identity(outcome) for outcome in islice(_texts(run), SEARCHED_SAMPLES)])
            jobs.append((row, run))
        except InputError as error:
            notes.append(f"Job {row['job']} is left out: {error}")
    cards: dict[_Identity, list[SampleCard]] = {identity: [] for identity, _ in counts.most_common(MOST_COMPARISONS)}
    for row, run in jobs:
        for outcome, chosen in _with_choice(islice(_texts(run), SEARCHED_SAMPLES)):
            if (identity := _identity(outcome)) in cards:
                cards[identity].append(_card(outcome, chosen, f"job {row['job']}", settings_text(row, keys)))
    if len(complete) > MOST_CARDS:
        notes.append(f"Showing {len(jobs)} of {len(complete):,} complete jobs, spread over the sweep's settings.")
    if len(counts) > len(cards):
        most = max(row["samples"] for row, _ in jobs)
        notes.append(
            f"Showing {len(cards)} samples from the start of the results; a job has up to {most:,}. "
            "All are in each job's results.jsonl."
        )
    return Samples([CardRow(f"Record {of.id}, {of.noun} {of.sample}", own) for of, own in cards.items()], notes)


def _texts(run: StoredRun) -> Iterator[Text]:
    return (line for line in run.results() if isinstance(line, Text))


def _compared_jobs(keys: Sequence[str], complete: Sequence[TableRow]) -> list[TableRow]:
    """Every setting gets a place before any gets a second seed."""
    if len(complete) <= MOST_CARDS:
        return list(complete)
    settings = evenly(grouped(complete, [key for key in keys if key != SEED]), MOST_CARDS)
    return [row for rows in settings for row in rows[: MOST_CARDS // len(settings)]]


def _identity(outcome: Text) -> _Identity:
    noun = "sample" if isinstance(outcome, Result) else "text" if outcome.is_answer is None else "choice"
    return _Identity(outcome.id, outcome.sample, noun)


def _with_choice(outcomes: Iterable[Text]) -> Iterator[tuple[Text, bool]]:
    """Each with whether it is the likeliest of a record's choices."""
    for (_, has_choices), group in groupby(outcomes, key=lambda one: (one.id, _identity(one).noun == "choice")):
        if has_choices:
            choices: list[Any] = list(group)
            likeliest = max(choices, key=lambda choice: choice.logprob)
            yield from ((choice, choice is likeliest) for choice in choices)
        else:
            yield from ((outcome, False) for outcome in group)


def _card(outcome: Text, is_chosen: bool, title: str, settings: str = "") -> SampleCard:
    tokens = shaded(outcome)
    logprobs = [logprob for logprob in outcome.logprobs if logprob is not None]
    summary = f"{len(logprobs):,} {'token' if len(logprobs) == 1 else 'tokens'} · log p {number_text(sum(logprobs))}"
    if isinstance(outcome, Score):
        badges = [("right answer", "good")] if outcome.is_answer else []
        badges += [("model's choice", "good" if outcome.is_answer else "bad")] if is_chosen else []
        return SampleCard(title, settings, tokens.context, None, tokens, badges, summary)
    badges = [] if outcome.correct is None else [("correct", "good") if outcome.correct else ("wrong", "bad")]
    ending = "stopped" if outcome.finish_reason == "stop" else "hit the length limit"
    if isinstance(outcome, StructuredResult):
        badges.append(("valid", "good") if outcome.valid else ("not valid", "bad"))
        ending = outcome.error or ending
    return SampleCard(title, settings, outcome.prompt, outcome.expected, tokens, badges, f"{summary} · {ending}")
