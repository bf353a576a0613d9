"""Agreement-based ensembling: each token's weights follow from what the members find likeliest."""

import math
from collections import defaultdict
from collections.abc import Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any, TypedDict

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.sampler import Merge, Sampler, Strategy, Term, merge_of
from doppler_engine.backends.step import Draws
from doppler_engine.config.sections import SamplingConfig
from doppler_engine.engine.machine import Machine
from doppler_engine.engine.sample import Sample
from doppler_engine.engine.sequence import Sequence
from doppler_engine.errors import InputError
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.tasks.network.config import EnsembleConfig

# A member that does not list the agreed token keeps this much of a say.
_LEAST_WEIGHT = 1e-4


class Agreed(TypedDict):
    token_id: int
    agreement: float
    weights: list[float]


def agree(lists: Items[Mapping[int, float]], min_agreement: float) -> Agreed:
    """Each member lists its likeliest tokens, best first, with their probabilities."""
    listed: defaultdict[int, list[float]] = defaultdict(list)
    for own in lists:
        for token, probability in own.items():
            listed[token].append(probability)
    agreed = max(listed, key=lambda token: (len(listed[token]), math.fsum(listed[token])))
    agreement = len(listed[agreed]) / len(lists)
    weights = [max(own.get(agreed, 0.0), _LEAST_WEIGHT) if agreement >= min_agreement else 1.0 for own in lists]
    total = math.fsum(weights)
    return Agreed(token_id=agreed, agreement=agreement, weights=[weight / total for weight in weights])


# A member's own draw is never used. Drawn like this, it is the likeliest token, which gives the row's normaliser.
LIKELIEST = Sampler(SamplingConfig(1, 0.0, None, None, None, 1.0, 0.0, 0.0, {}, (), (), 0), (), (0, 0))


@dataclass(eq=False)
class EnsembleMember:
    machine: Machine
    prompt: list[int]
    adaptation: Adaptation | None
    sequence: Sequence = field(init=False)
    latest: tuple[int, Draws, int] = field(init=False)  # its seat, and its row of its last step's draws

    @property
    def pages(self) -> int:
        """The most that it can come to hold."""
        return ceil_div(self.sequence.positions, self.machine.scheduler.capacity.page_size)

    def term(self, weight: float) -> Term:
        seat, draws, row = self.latest
        return Term(seat, int(draws.token_ids[row]), float(draws.logprobs[row]), weight)

    def likeliest(self, count: int) -> dict[int, float]:
        _, draws, row = self.latest
        tokens, logprobs = draws.top_token_ids[row, :count].tolist(), draws.top_logprobs[row, :count].tolist()
        return dict(zip(tokens, map(math.exp, logprobs), strict=True))


class EnsembleSample:
    """The sample's own sequence is never scheduled. It has the merged logits' sampler, or the tokens to score."""

    def __init__(self, sample: Sample[Any], settings: EnsembleConfig, voters: list[EnsembleMember]) -> None:
        self.sample = sample
        self.voters = voters
        self.drawn: list[int] = []
        self.agreements: list[Agreed] = []
        self._settings = settings
        own = sample.sequence
        room = min(voter.machine.scheduler.capacity.positions - len(voter.prompt) for voter in voters)
        own.max_draws = min(own.max_draws, room)
        for voter in voters:
            draws = len(own.targets) or own.max_draws
            voter.sequence = Sequence(voter.prompt, LIKELIEST, draws, [], voter.adaptation, self.drawn)
        if not fit_together([self]):
            raise InputError(
                "its members' prompts and answers cannot be in the cache together; "
                "raise kv_cache.num_pages, or lower sampling.max_tokens"
            )

    @property
    def position(self) -> int:
        """Of the token whose logits are merged next. As in plain generation, the noise depends on it."""
        return self.voters[0].sequence.known - 1

    def merge(self) -> Merge:
        settings = self._settings
        weights: Items[float] = settings.weights or [1.0] * len(self.voters)
        if agreement := settings.agreement:
            lists = [voter.likeliest(agreement.top_k) for voter in self.voters]
            self.agreements.append(agree(lists, agreement.min_agreement))
            weights = self.agreements[-1]["weights"]
        # After the softmax, a weighted sum of logits is the weighted geometric mean of the distributions.
        strategy: Strategy = settings.merge if settings.merge in ("max", "mixture") else "weighted"
        terms = [voter.term(weight) for voter, weight in zip(self.voters, weights, strict=True)]
        return merge_of(strategy, settings.temperature, terms)


def fit_together(groups: Items[EnsembleSample]) -> bool:
    """To their very ends. No member is then ever kept waiting or parked, which would stall all of its group."""
    voters = [voter for group in groups for voter in group.voters]
    for machine in {voter.machine for voter in voters}:
        capacity, pages = machine.scheduler.capacity, [voter.pages for voter in voters if voter.machine is machine]
        if len(pages) > capacity.sequences or sum(pages) > capacity.pages:
            return False
    return True
