"""Counts and times of the steps that have run."""

from dataclasses import dataclass, field

from doppler_engine.backends.interface import Memory
from doppler_engine.backends.step import TOKEN_CLASSES, Capacity, TokenClass


@dataclass
class Meter:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    first_tokens: int = 0
    decode_tokens: int = 0
    decode_steps: int = 0
    keys_read: int = 0
    first_token_seconds: float | None = None
    seconds: dict[TokenClass, float] = field(default_factory=lambda: dict.fromkeys(TOKEN_CLASSES, 0.0))

    def counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "cached_prompt_tokens": self.cached_prompt_tokens,
            "generated_tokens": self.first_tokens + self.decode_tokens,
        }

    def speeds(self, memory: Memory, capacity: Capacity) -> dict[str, float | None]:
        decode_bytes = (
            self.decode_steps * memory.weight_bytes_per_step
            + self.keys_read * memory.cache_bytes / capacity.cache_slots
        )
        return {
            "prefill_tokens_per_second": _rate(self.prompt_tokens, self.seconds["prompt"]),
            "decode_tokens_per_second": _rate(self.decode_tokens, self.seconds["generated"]),
            "decode_gb_per_second": _rate(decode_bytes / 1e9, self.seconds["generated"]),
            "time_to_first_token_seconds": self.first_token_seconds,
        }


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if amount else None
