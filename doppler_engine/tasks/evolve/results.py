"""The lines of results.jsonl for task=evolve."""

from dataclasses import dataclass
from typing import Any

from doppler_engine.engine.results import Row


@dataclass(frozen=True)
class Individual(Row):
    """One member of a generation. Its `id` is the generation, and `sample` its rank there."""

    born: int
    score: float | None
    error: str | None
    figures: dict[str, Any]
    network: dict[str, Any]

    INEXACT = ("figures",)
