"""What a walk through a network asks for. Equal requests get equal replies, so each is worked out once."""

from dataclasses import dataclass
from typing import NamedTuple

from doppler_engine.engine.ensembles.sample import Agreed
from doppler_engine.engine.results import Result, Score
from doppler_engine.tasks.network.questions import Question


@dataclass(frozen=True)
class GenerateCall:
    question: Question
    voice: str
    given: str
    temperature: float
    stream: int
    sample: int


@dataclass(frozen=True)
class ScoreCall:
    """Score one of the question's continuations."""

    question: Question
    voice: str
    given: str
    choice: int


@dataclass(frozen=True)
class RouteCall:
    """Compare a text with the embedding of each voice that has one. The reply maps their names to cosines."""

    question: Question
    text: str


class ExpertReply(NamedTuple):
    """The reply to a `Write` or a `Rate`."""

    line: Result | Score
    agreements: list[Agreed] | None


Call = GenerateCall | ScoreCall | RouteCall
CallReply = ExpertReply | dict[str, float]
