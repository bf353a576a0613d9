"""The lines that task=energy writes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from doppler_engine.engine.results import Row

STATE_FILE = "state.safetensors"


class HistoryPoint(TypedDict):
    step: int
    energy: float


@dataclass(frozen=True)
class RelaxedState(Row):
    """The one line of an l2 run. A large state is only in the state file."""

    shape: list[int]
    steps: int
    stop_reason: Literal["converged", "stalled", "max_steps"]
    energy: float
    history: list[HistoryPoint]
    state: list[float] | None
    state_summary: dict[str, float]
    state_sha256: str

    # A device may flush a subnormal number to zero, or give zero another sign.
    INEXACT: ClassVar[tuple[str, ...]] = ("state_sha256",)


@dataclass(frozen=True)
class RelaxedBoard(RelaxedState):
    """The one line of a quintel run."""

    components: dict[str, float | None]
    board: list[str] | None
    filled_cells: int
    rules: dict[str, bool]


@dataclass(frozen=True)
class ScoredRow(Row):
    """One row under an energy head."""

    rank: int
    score: float
    logit: float
    energy: float
    metadata: Any


ENERGY_OUTCOMES = (RelaxedState, RelaxedBoard, ScoredRow)


def best_rows(lines: Iterable[Row], most: int) -> list[ScoredRow]:
    rows = (line for line in lines if isinstance(line, ScoredRow) and line.rank <= most)
    return sorted(rows, key=lambda row: row.rank)
