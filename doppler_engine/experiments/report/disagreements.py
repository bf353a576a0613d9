"""The questions on which a sweep's configurations disagree, with what each was asked and what it said."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from doppler_engine.experiments.comparison import Ranking, Standing
from doppler_engine.experiments.question_table import QuestionId, outcomes_of
from doppler_engine.experiments.sweep.record import SweepRecord, job_run
from doppler_engine.experiments.values import evenly, head, shared_ends, tail
from doppler_engine.tasks.outcomes import Outcome

MOST_QUESTIONS = 100
MOST_CONFIGURATIONS = 12
_PROMPT_END = 600
_CONTEXT = 60
_PREVIEW = 160


class PromptParts(NamedTuple):
    before: str
    own: str
    after: str


@dataclass
class Attempts:
    """One configuration's at one question. The one that is shown is the first of the most typical."""

    mean: float
    shown: Outcome | None = None
    count: int = 0
    states: set[str] = field(default_factory=set)  # of right, wrong and unanswered
    prompt: PromptParts | None = None  # None where all were given the same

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
        is_shared = len(set(prompts)) == 1
        before, after = shared_ends(prompts)
        for each, prompt in () if is_shared else zip(attempts, prompts, strict=True):
            stop = len(prompt) - after
            own = prompt[before:stop]
            own = own if len(own) <= _PROMPT_END else head(own, _PROMPT_END // 3) + own[-2 * _PROMPT_END // 3 :]
            each.prompt = PromptParts(tail(prompt[:before], _CONTEXT), own, tail(prompt[stop:], _PROMPT_END // 2))
        preview = tail(" ".join(question[start : len(question) - end].split()), _PREVIEW)
        shared = tail(prompts[0], _PROMPT_END) if is_shared else ""
        yield Disagreement(name, preview, shared, outcomes[0].target, attempts)
