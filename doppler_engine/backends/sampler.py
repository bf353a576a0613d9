"""One sequence's sampling settings, in the terms that both backends compute with."""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.config.views import SamplingConfig, decided

# With these two bounds a score stays finite at any temperature.
MAX_INVERSE_TEMPERATURE = 1e30
MAX_LOGIT_GAP = 1e6
NO_FLOOR = -3e38
# Top-p adds up probabilities as integers, in units of one over this, so that the order of the sum cannot matter.
MASS_UNITS = 2**31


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
    def top_p(self) -> float | None:
        return self.settings.top_p if self.is_random and self.settings.top_p != 1 else None

    @property
    def score_floor(self) -> float:
        """Min-p, as a bound on a token's score: its log-probability less that of the most likely token."""
        return math.log(self.settings.min_p) if self.settings.min_p else NO_FLOOR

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
