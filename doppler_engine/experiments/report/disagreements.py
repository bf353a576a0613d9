"""The questions on which a sweep's configurations disagree, with what each was asked and what it said."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from doppler_engine.experiments.comparison import Ranking, Standing
from doppler_engine.experiments.question_table import QuestionId, outcomes_of
from doppler_engine.experiments.sweep.record import SweepRecord, job_run
from doppler_engine.experiments.values import evenly, shared_ends, tail
from doppler_engine.tasks.outcomes import Outcome

MOST_QUESTIONS = 100
MOST_CONFIGURATIONS = 12
_PROMPT_END = 600
_CONTEXT = 200
_WORDS = re.compile(r"\S+\s*|\s+")
_PREVIEW = 160


@dataclass
class Attempts:
    """One configuration's at one question. The one that is shown is the first of the most typical."""

    mean: float
    shown: Outcome | None = None
    count: int = 0
    states: set[str] = field(default_factory=set)  # of right, wrong and unanswered
    prompt: list[tuple[str, bool]] = field(default_factory=list)  # in pieces, of which some differ; or empty if none do

    def add(self, outcome: Outcome, metric: str) -> None:
        value, self.count = outcome.values[metric], self.count + 1
        self.states.add("right" if value else "unanswered" if outcome.answer is None else "wrong")
        if not self.shown or abs(value - self.mean) < abs(self.shown.values[metric] - self.mean):
            self.shown = outcome

    @property
    def state(self) -> str:
        if "right" in self.states:
            return "mixed" if len(self.states) > 1 else "right"
        return "wrong" if "wrong" in self.states else "unanswered"


class Disagreement(NamedTuple):
    id: QuestionId
    preview: str
    prompt: str  # if all were given the same
    target: str
    attempts: list[Attempts]


class Disagreements(NamedTuple):
    standings: list[Standing]
    questions: list[Disagreement]
    total: int


def find_disagreements(sweep: SweepRecord, ranking: Ranking) -> Disagreements:
    """Among the best configurations. For a share they are spread over the data; otherwise they are the widest."""
    table, standings = ranking.table, ranking.standings[:MOST_CONFIGURATIONS]
    lowest = highest = table.columns[0].values
    for column in table.columns[1:MOST_CONFIGURATIONS]:
        lowest, highest = np.minimum(lowest, column.values), np.maximum(highest, column.values)
    differing = np.flatnonzero((spreads := np.round(highest - lowest, 12)) > 0)
    widest = differing[np.argsort(-spreads[differing], kind="stable")[:MOST_QUESTIONS]]
    places = differing[evenly(range(len(differing)), MOST_QUESTIONS)] if table.is_share else widest
    found = {
        table.ids[place]: [Attempts(float(column.values[place])) for column in table.columns[:MOST_CONFIGURATIONS]]
        for place in places
    }
    for number, standing in enumerate(standings if found else ()):
        for job in standing.jobs:
            for outcome in outcomes_of(job_run(sweep, job)):
                if outcome.id in found and outcome.values.get(table.metric) is not None:
                    found[outcome.id][number].add(outcome, table.metric)
    return Disagreements(standings, list(_described(found)), len(differing))


def _described(found: dict[QuestionId, list[Attempts]]) -> Iterator[Disagreement]:
    shown = {name: [each.shown for each in attempts if each.shown] for name, attempts in found.items()}
    # What the best configuration's prompts all start and end with is its template, and the rest is the question.
    asked = [outcomes[0].prompt or outcomes[0].text for outcomes in shown.values()]
    start, end = shared_ends(asked) if len(set(asked)) > 1 else (0, 0)
    for (name, attempts), outcomes, question in zip(found.items(), shown.values(), asked, strict=True):
        prompts = [outcome.prompt for outcome in outcomes]
        other = next((prompt for prompt in prompts if prompt != prompts[0]), None)
        for each, prompt in zip(attempts, prompts, strict=True) if other is not None else ():
            each.prompt = list(_marked(prompt, str(other) if prompt == prompts[0] else prompts[0]))
        preview = tail(" ".join(question[start : len(question) - end].split()), _PREVIEW)
        shared = tail(prompts[0], _PROMPT_END) if other is None else ""
        yield Disagreement(name, preview, shared, outcomes[0].target, attempts)


def _marked(prompt: str, other: str) -> Iterator[tuple[str, bool]]:
    """Its pieces, each with whether `other` lacks it. Long ones are cut."""
    before, after = shared_ends([prompt, other])
    ours, theirs = (_WORDS.findall(tail(text[before : len(text) - after], _PROMPT_END)) for text in (prompt, other))
    yield tail(prompt[:before], _CONTEXT), False
    for change, start, stop, _, _ in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if stop > start:
            yield "".join(ours[start:stop]), change != "equal"
    yield tail(prompt[len(prompt) - after :], _CONTEXT), False
