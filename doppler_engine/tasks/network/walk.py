"""One sample's way through a network, a level at a time. It runs nothing itself, so walks can share a batch."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Generator, Hashable, Mapping
from typing import Any

from doppler_engine.config.root import decided
from doppler_engine.engine.results import Result, Score
from doppler_engine.tasks.network.calls import Call, ExpertReply, GenerateCall, RouteCall, ScoreCall
from doppler_engine.tasks.network.config import EdgeConfig, GraphConfig, NodeConfig
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.questions import BETWEEN_TEXTS, Question
from doppler_engine.tasks.network.report import NetworkResult, NetworkScore, NodeOutput, NodeScore, NodeTrace
from doppler_engine.tasks.network.topology import levels, live_links, voting_nodes


def nearest(similarities: Mapping[str, float], top_k: int) -> list[str]:
    """The `top_k` names, most similar first. Ties go to the earlier."""
    return sorted(similarities, key=lambda name: -similarities[name])[:top_k]


def elect(answers: Mapping[str, Hashable], votes: Mapping[str, float]) -> str:
    """Of the nodes whose answer has the most votes in all, the one with the most of its own. Ties go to the earlier."""
    pools: defaultdict[Hashable, list[str]] = defaultdict(list)
    for node, answer in answers.items():
        pools[answer].append(node)
    winners = max(pools.values(), key=lambda nodes: math.fsum(votes[node] for node in nodes))
    return max(winners, key=votes.__getitem__)


Lines = list[NetworkResult] | list[NetworkScore]
Asking = Generator[list[Call], Mapping[Call, Any], None]


class Wiring:
    """What all walks through one network have in common."""

    def __init__(self, network: GraphConfig, experts: ExpertSet) -> None:
        self.network, self.experts = network, experts
        self.nodes = {node.id: node for node in network.nodes}
        level_of = levels(network)
        count = min(max(level_of.values()) + 1, network.depth or len(level_of))
        self.levels = [[node for node in network.nodes if level_of[node.id] == level] for level in range(count)]
        self.edges = live_links(network)
        self.voters = voting_nodes(network)
        self.scorers = set(self.voters if experts.task.mode == "score" else ())
        self.writers = {edge.parent for edge in self.edges} | set(self.voters) - self.scorers

    def experts_of(self, nodes: set[str]) -> set[str]:
        return {self.nodes[name].expert for name in nodes}

    def stream(self, node: NodeConfig, question: Question) -> int:
        """A node's random stream. A lone node keeps the record's stream, and so equals plain generation."""
        stream = int(question.record.get("stream", 0))
        if len(self.nodes) == 1:
            return stream
        return int.from_bytes(hashlib.sha256(f"{stream} {node.id}".encode()).digest()[:6], "little")


class Walk:
    def __init__(self, wiring: Wiring, question: Question, sample: int) -> None:
        self._wiring, self._sample = wiring, sample
        self.question = question
        within = {node.id for level in wiring.levels for node in level}
        self._traces = {
            node.id: NodeTrace(
                node=node.id,
                expert=node.expert,
                status="unreached" if node.id in within else "depth",
                parents=[],
                similarity=None,
                vote=None,
                output=None,
                score=None,
            )
            for node in wiring.network.nodes
        }
        self._taken: set[EdgeConfig] = set()
        self._written: dict[str, Result] = {}
        self._rated: dict[str, list[ExpertReply]] = {}

    def steps(self) -> Asking:
        """Each list of requests is answered before the next. Every level asks twice, which keeps walks in step."""
        wiring = self._wiring
        offers: dict[str | None, list[NodeConfig]] = {None: wiring.levels[0]}
        for level in wiring.levels:
            yield from self._route(offers)
            running = [node for node in level if self._traces[node.id]["status"] == "ran"]
            yield from self._run(running)
            offers = {
                node.id: [wiring.nodes[edge.child] for edge in wiring.edges if edge.parent == node.id]
                for node in running
            }

    def _route(self, offers: dict[str | None, list[NodeConfig]]) -> Asking:
        """Choose among each parent's children, or for None among the roots."""
        wiring, responders = self._wiring, self._wiring.experts.responders
        routes = {
            parent: RouteCall(self.question, self.question.prompt if parent is None else self._written[parent].answer)
            for parent, nodes in offers.items()
            if any(responders[node.expert].embedding is not None for node in nodes)
        }
        replies = yield list(routes.values())
        for parent, nodes in offers.items():
            kept = self._near(nodes, replies[routes[parent]]) if parent in routes else [node.id for node in nodes]
            chosen = kept if parent is None else kept[: wiring.network.branching]
            for node in nodes:
                if (trace := self._traces[node.id])["status"] != "ran":
                    trace["status"] = "ran" if node.id in chosen else "branching" if node.id in kept else "router"
            self._taken |= {edge for edge in wiring.edges if edge.parent == parent and edge.child in chosen}

    def _near(self, nodes: list[NodeConfig], cosines: dict[str, float]) -> list[str]:
        router = self._wiring.experts.task.router
        assert router, "the config's checks refuse an embedding without a router"
        similarities = {node.id: cosines[node.expert] for node in nodes if node.expert in cosines}
        for name, similarity in similarities.items():
            earlier = self._traces[name]["similarity"]
            self._traces[name]["similarity"] = similarity if earlier is None else max(similarity, earlier)
        near = nearest(similarities, router.top_k)
        return [node.id for node in nodes if node.id in near or node.id not in similarities]

    def _run(self, nodes: list[NodeConfig]) -> Asking:
        wiring, question = self._wiring, self.question
        writes: dict[str, GenerateCall] = {}
        rates: dict[str, list[ScoreCall]] = {}
        for node in nodes:
            trace = self._traces[node.id]
            inputs = [edge for edge in wiring.edges if edge.child == node.id and edge in self._taken]
            trace["parents"] = [edge.parent for edge in inputs]
            texts = [self._written[edge.parent].answer for edge in inputs]
            given = BETWEEN_TEXTS.join(texts) if inputs else question.prompt
            if node.id in wiring.voters:
                reach = math.fsum(edge.weight for edge in inputs) if inputs else 1.0
                trace["vote"] = 1.0 if node.weight is None else node.weight * reach
            if node.id in wiring.writers:
                writes[node.id] = self._write(node, given)
            if node.id in wiring.scorers:
                choices = range(len(question.continuations))
                rates[node.id] = [ScoreCall(question, node.expert, given, choice) for choice in choices]
        replies = yield [*writes.values(), *(rate for own in rates.values() for rate in own)]
        self._rated |= {name: [replies[rate] for rate in own] for name, own in rates.items()}
        for name, write in writes.items():
            result, agreements = replies[write]
            self._written[name] = result
            self._traces[name]["output"] = NodeOutput(
                stream=wiring.stream(wiring.nodes[name], question),
                prompt=result.prompt,
                token_ids=result.token_ids,
                logprobs=result.logprobs,
                text=result.text,
                finish_reason=result.finish_reason,
                agreements=agreements,
            )

    def _write(self, node: NodeConfig, given: str) -> GenerateCall:
        own = self._wiring.experts.responders[node.expert].members[0].model.sampling.temperature
        temperature = decided(own) if node.temperature is None else node.temperature
        # Without noise, all streams and samples are one request.
        stream, sample = (self._wiring.stream(node, self.question), self._sample) if temperature else (0, 0)
        return GenerateCall(self.question, node.expert, given, temperature, stream, sample)

    def lines(self) -> Lines:
        """The result rows, once `steps` has ended. A node that scores votes for its likeliest continuation."""
        votes = {name: vote for name in self._wiring.voters if (vote := self._traces[name]["vote"]) is not None}
        answers: dict[str, Hashable] = {
            name: _likeliest(self._rated[name]) if self._rated else self._written[name].answer for name in votes
        }
        node = elect(answers, votes)
        if not self._rated:
            fields: dict[str, Any] = vars(self._written[node]) | {"sample": self._sample}
            return [NetworkResult(**fields, node=node, nodes=list(self._traces.values()))]
        return [
            NetworkScore(**vars(said.line), node=node, nodes=[self._with_score(name, choice) for name in self._traces])
            for choice, said in enumerate(self._rated[node])
        ]

    def _with_score(self, node: str, choice: int) -> NodeTrace:
        trace = self._traces[node].copy()
        if node in self._rated:
            line, agreements = self._rated[node][choice]
            logprobs = [logprob for logprob in line.logprobs if logprob is not None]
            trace["score"] = NodeScore(logprobs=logprobs, agreements=agreements)
        return trace


def _likeliest(choices: list[ExpertReply]) -> int:
    return max((said.line for said in choices if isinstance(said.line, Score)), key=lambda line: line.logprob).sample
