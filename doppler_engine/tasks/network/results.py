"""The lines of results.jsonl for task=network. schemas/node_trace.json describes a trace."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from doppler_engine.engine.ensembles.sample import Agreed
from doppler_engine.engine.results import FinishReason, Result, Score


class NodeOutput(TypedDict):
    stream: int
    prompt: str
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: FinishReason
    agreements: list[Agreed] | None


class NodeScore(TypedDict):
    logprobs: list[float]
    agreements: list[Agreed] | None


class NodeTrace(TypedDict):
    node: str
    expert: str
    status: Literal["ran", "router", "branching", "depth", "unreached"]
    parents: list[str]
    similarity: float | None
    vote: float | None
    output: NodeOutput | None
    score: NodeScore | None


@dataclass(frozen=True)
class NetworkResult(Result):
    """The sample of the `node` that was chosen."""

    node: str
    nodes: list[NodeTrace]


@dataclass(frozen=True)
class NetworkScore(Score):
    """A continuation as the chosen `node` scored it."""

    node: str
    nodes: list[NodeTrace]
