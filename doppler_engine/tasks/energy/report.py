"""The rows of task=energy, and how they are shown: in the terminal, and in the report."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from doppler_engine.arrays import ceil_div
from doppler_engine.engine.results import Row
from doppler_engine.errors import InputError
from doppler_engine.tasks.task import FinishedRun, Section

STATE_FILE = "state.safetensors"
_ROWS_PRINTED = 10
MOST_ROWS = 200
MOST_PIXELS = 128  # along a side
_SHADES = 16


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


def best_rows(lines: Iterable[Row], most: int) -> list[ScoredRow]:
    rows = (line for line in lines if isinstance(line, ScoredRow) and line.rank <= most)
    return sorted(rows, key=lambda row: row.rank)


class Picture(NamedTuple):
    title: str
    side: int
    block: int  # cells along the side of a pixel
    strokes: dict[float, str]  # an SVG path for each opacity


def section(run: FinishedRun) -> Section:
    if (row := next(run.results(), None)) is None:
        raise InputError(f"{run.path / 'results.jsonl'} is empty")
    if isinstance(row, RelaxedState):
        history = [(point["step"], point["energy"]) for point in row.history]
        content = {"line": row, "history": history, "pictures": _pictures(run) if isinstance(row, RelaxedBoard) else []}
    else:
        content = {"line": None, "rows": best_rows(run.results(), MOST_ROWS)}
    return Section("Energy", Path(__file__).with_suffix(".html"), content)


def summary(run: FinishedRun) -> list[str]:
    row, lines = next(run.results()), []
    if isinstance(row, ScoredRow):
        best, others = best_rows(run.results(), _ROWS_PRINTED), run.metrics["samples"] - _ROWS_PRINTED
        lines = [f"{row.rank}. {row.id}: score {row.score:.6g}, energy {row.energy:.6g}" for row in best]
        return lines + [f"and {others:,} more in results.jsonl"] * (others > 0)
    if isinstance(row, RelaxedBoard):
        lines = [" ".join(".#"[int(cell)] for cell in cells) for cells in row.board or ()]
        lines.append(f"{row.filled_cells:,} filled" + ("" if row.board else f"; the board is in {STATE_FILE}"))
        lines += [f"{rule}: {'satisfied' if holds else 'not satisfied'}" for rule, holds in row.rules.items()]
    return [*lines, f"energy {row.energy:.6g} after {row.steps:,} steps ({row.stop_reason})"]


def _pictures(run: FinishedRun) -> list[Picture]:
    try:
        tensors = load_file(run.path / STATE_FILE)
        return [picture("rounded board", tensors["board"]), picture("state, from 0 to 1", tensors["state"])]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot read the board from {run.path / STATE_FILE}: {error}") from error


def picture(title: str, cells: NDArray[Any]) -> Picture:
    """A large board is shown as the means of square blocks."""
    block = ceil_div(len(cells), MOST_PIXELS)
    starts = np.arange(0, len(cells), block)
    widths = np.diff(starts, append=len(cells))
    sums = np.add.reduceat(np.add.reduceat(cells.astype(np.float64).clip(0, 1), starts, axis=0), starts, axis=1)
    strokes: dict[float, str] = {}
    for y, row in enumerate((np.rint(sums / np.outer(widths, widths) * _SHADES) / _SHADES).tolist()):
        x = 0
        for opacity, alike in groupby(row):
            length = len(list(alike))
            if opacity:
                strokes[opacity] = strokes.get(opacity, "") + f"M{x} {y}.5h{length}"
            x += length
    return Picture(title, len(starts), block, strokes)
