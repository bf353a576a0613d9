"""Counts and times of the steps that have run."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from doppler_engine.arrays import Ints
from doppler_engine.backends.interface import Memory
from doppler_engine.backends.step import TOKEN_CLASSES, Capacity, TokenClass
from doppler_engine.graph.graph import Graph


@dataclass
class Meter:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    first_tokens: int = 0
    decode_tokens: int = 0
    decode_steps: int = 0
    decode_rows: int = 0
    keys_read: Counter[int | None] = field(default_factory=Counter)  # in a layer with each window
    first_token_seconds: float | None = None
    seconds: dict[TokenClass, float] = field(default_factory=lambda: dict.fromkeys(TOKEN_CLASSES, 0.0))

    def count_decode_step(self, positions: Ints, windows: tuple[int | None, ...]) -> None:
        self.decode_steps += 1
        self.decode_rows += len(positions)
        for window in windows:
            self.keys_read[window] += int((np.minimum(positions, window - 1) if window else positions).sum()) + len(
                positions
            )

    def counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "cached_prompt_tokens": self.cached_prompt_tokens,
            "generated_tokens": self.first_tokens + self.decode_tokens,
        }

    def speeds(self, graph: Graph, memory: Memory, capacity: Capacity) -> dict[str, float | None]:
        keys = sum(self.keys_read[cache.window] * cache.heads * cache.head_dim for cache in graph.caches)
        decode_bytes = (
            self.decode_steps * memory.weight_bytes_per_step
            + 2 * keys * (2 if capacity.cache_dtype == "f16" else 4)
            + self.decode_rows * sum(4 * math.prod(state.shape) for state in graph.states)
        )
        return {
            "prefill_tokens_per_second": _rate(self.prompt_tokens, self.seconds["prompt"]),
            "decode_tokens_per_second": _rate(self.decode_tokens, self.seconds["generated"]),
            "decode_gb_per_second": _rate(decode_bytes / 1e9, self.seconds["generated"]),
            "time_to_first_token_seconds": self.first_token_seconds,
        }


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if amount else None
