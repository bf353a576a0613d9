"""A sequence's sampling settings and an ensemble's merge rule, in the terms that both backends compute with."""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.arithmetic import ln
from doppler_engine.config.root import decided
from doppler_engine.config.sections import SamplingConfig

# With these two bounds a score stays finite at any temperature.
MAX_INVERSE_TEMPERATURE = 1e30
MAX_LOGIT_GAP = 1e6
NO_FLOOR = -3e38


@dataclass(frozen=True)
class Sampler:
    settings: SamplingConfig
    prompt: Sequence[int]
    key: tuple[int, int]

    @property
    def is_random(self) -> bool:
        return decided(self.settings.temperature) > 0

    @property
    def inverse_temperature(self) -> float:
        """0 stands for greedy."""
        return min(1 / decided(self.settings.temperature), MAX_INVERSE_TEMPERATURE) if self.is_random else 0.0

    def top_k(self, vocabulary: int) -> int | None:
        """None where the filter would remove nothing that could be drawn; likewise `top_p`."""
        top_k = self.settings.top_k
        return top_k if self.is_random and top_k is not None and top_k < vocabulary else None

    @property
    def top_p(self) -> int | None:
        """In units of 2^-32."""
        top_p = self.settings.top_p
        return max(1, int(top_p * 2**32)) if self.is_random and top_p and top_p != 1 else None

    @property
    def score_floor(self) -> float:
        """Min-p, as a bound on a token's score: its log-probability less that of the most likely token."""
        return ln(self.settings.min_p) if self.settings.min_p else NO_FLOOR

    @property
    def is_penalised(self) -> bool:
        settings = self.settings
        return (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty) != (1, 0, 0)

    def bias(self, vocabulary: int) -> Floats | None:
        if not self.settings.logit_bias:
            return None
        bias = np.zeros(vocabulary, np.float32)
        bias[list(self.settings.logit_bias)] = list(self.settings.logit_bias.values())
        return bias


def noise_key(seed: int, prompt: Sequence[int], stream: int, sample: int) -> tuple[int, int]:
    """What a sample's noise depends on, besides the position and the token. Changing this changes every result."""
    digest = hashlib.sha256(struct.pack(f"<3Q{len(prompt)}I", seed, stream, sample, *prompt)).digest()
    low, high = struct.unpack_from("<2I", digest)
    return low, high


Strategy = Literal["weighted", "max", "mixture"]
# A GPU may read a smaller weight as 0, and a mixture would then take the log of 0.
_LEAST_WEIGHT = 1e-30


class Term(NamedTuple):
    """One member's row. Its likeliest token and that one's log-probability give the row's normaliser."""

    seat: int
    best_token: int
    best_logprob: float
    weight: float


class Merge(NamedTuple):
    """`max` and `mixture` work on log-probabilities, then go back to the first term's offset, as penalties see it."""

    strategy: Strategy
    inverse_temperature: float
    terms: list[Term]


def merge_of(strategy: Strategy, temperature: float, terms: Sequence[Term]) -> Merge:
    """The weights then add up to 1. Every strategy leaves one term as it is, but only `weighted` to the last bit."""
    total = math.fsum(term.weight for term in terms)
    kept = [term._replace(weight=share) for term in terms if (share := term.weight / total) >= _LEAST_WEIGHT]
    return Merge(strategy if len(kept) > 1 else "weighted", 1 / temperature, kept)
